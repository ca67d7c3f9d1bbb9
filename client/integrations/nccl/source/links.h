// Counts the steps of each connection over the network, in a file that the agent reads in a hang.
//
// Both ends count the same steps. So a connection is stuck if its sender has offered more of them
// than its receiver has got, although that waits. A socket's sender alone would not show it: its
// send ends once the kernel has the data.
#pragma once
#include <tuple>
#include <utility>

#include "handles.h"
#include "interface.h"
#include "job_folder.h"

namespace rankwatch {

// Messages and collectives have separate connections, so a transfer must know its operation's kind.
constexpr Tag UNRECORDED_MESSAGE{Tag::NONE, 1};

class Links {
 public:
  // All ranks of a process share one file, under a name for each.
  void open(const std::string& stem) {
    const std::string path = stem + LINKS_SUFFIX;
    if (rows_) return static_cast<void>(link(path_.c_str(), path.c_str()) == 0);
    constexpr size_t SIZE_BYTES = Tag::INDICES * sizeof(LinkRow);
    check_room(folder_of(path), SIZE_BYTES);
    allocate_file(path, SIZE_BYTES);
    void* memory = mmap(nullptr, SIZE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED,
                        OpenFile(path, O_RDWR).number, 0);
    if (memory == MAP_FAILED) fail(path);
    rows_ = static_cast<LinkRow*>(memory);
    path_ = path;
  }

  // The caller of this and of `forget` holds Ring::mutex. A connection that finds no row never gets
  // one, since its count would start late.
  Tag find(uint64_t group, int rank, int own_index, const EventDescription& event,
           bool is_message) {
    const auto& op = event.proxy_op;
    const int16_t channel = op.channel * 2 + is_message;
    const auto key = std::make_tuple(group, op.peer, channel, op.is_send != 0);
    auto found = indices_.find(key);
    if (found == indices_.end()) {
      if (free_.empty() && used_ == Tag::INDICES) has_overflowed_ = true;
      if (has_overflowed_) return {};
      const int index = free_.empty() ? used_++ : free_.back();
      if (!free_.empty()) free_.pop_back();
      rows_[index] = {0, rank, own_index, op.peer, channel, op.is_send != 0, 0, 0};
      __atomic_store_n(&rows_.load()[index].group, group, __ATOMIC_RELEASE);
      found = indices_.emplace(key, index).first;
    }
    return {Tag::LINK, found->second};
  }

  void forget(uint64_t group) {
    auto entry = indices_.lower_bound({group, INT32_MIN, 0, false});
    for (; entry != indices_.end() && std::get<0>(entry->first) == group;
         entry = indices_.erase(entry)) {
      rows_[entry->second].group = 0;
      free_.push_back(entry->second);
    }
  }

  // Only its communicator's proxy thread writes a row, so this takes no lock.
  void count(int index, int state) {
    LinkRow* rows = rows_.load(std::memory_order_relaxed);
    if (!rows) return;
    LinkRow& row = rows[index];
    if (state == EventState::SEND_READY) row.offered = row.passed + 1;  // repeated at each try
    if (state == EventState::RECEIVE_POSTED) ++row.offered;
    if (state == EventState::SEND_POSTED || state == EventState::RECEIVED) ++row.passed;
  }

 private:
  std::atomic<LinkRow*> rows_{nullptr};
  std::map<std::tuple<uint64_t, int, int, bool>, int> indices_;
  std::string path_;
  std::vector<int> free_;
  int used_ = 0;
  bool has_overflowed_ = false;
};

}  // namespace rankwatch
