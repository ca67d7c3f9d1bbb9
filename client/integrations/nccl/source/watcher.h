// Decides which rank a communicator belongs to, whether a hook records it already, and so which
// events NCCL must send. It hands the events to events.h and links.h.
#pragma once
#include <set>

#include "events.h"
#include "links.h"
#include "process.h"

namespace rankwatch {

class Watcher {
 public:
  // The events that we need now. `nccl_version` is that of the interface.
  int mask(int nccl_version) const {
    using namespace EventType;
    const int calls = nccl_version == 4 ? COLLECTIVE | MESSAGE : COLLECTIVE_CALL | MESSAGE_CALL;
    return (undecided_ || direct_ ? calls | COLLECTIVE | MESSAGE : 0) |
           (traces_kernels_ ? KERNEL_CHANNEL : 0) | (on_network_ ? PROXY_OP | PROXY_STEP : 0);
  }

  bool has_hook() const { return has_hook_; }

  // A hook has made this process a rank. `stem` is empty if it has no ring.
  void join(const std::string& stem, Place place) {
    const Guard guard(setup_mutex_);
    has_hook_ = true;
    hook_stem_ = stem;
    hook_place_ = place;
    is_off_ = stem.empty();
    auto earlier = std::exchange(ranks_, {});
    for (auto& [_, rank] : earlier) move_communicators(rank);
  }

  // The hook records the calls that come from a library with this in its path.
  void leave_to_hook(const std::string& part) {
    const Guard guard(setup_mutex_);
    if (std::find(hooked_.begin(), hooked_.end(), part) == hooked_.end()) hooked_.push_back(part);
  }

  // Returns its index, or 0 if it is not watched.
  int add(const CommunicatorInfo& info, int nccl_version) {
    const Guard guard(setup_mutex_);
    if (is_off_ || info.size < 2 || info.size > MAX_WORLD_SIZE) return 0;
    // A launcher may pass on NCCL's variables to a host that nobody watches.
    if (!has_hook_ && variable(JOB_ID_VARIABLE).empty()) return 0;
    int index = 1;
    while (index < Tag::INDICES && communicators_[index].owner != Owner::NOBODY) ++index;
    if (index == Tag::INDICES) return 0;
    Communicator& added = communicators_[index];
    added.id = info.id;
    added.group = info.id >> 1 ? info.id >> 1 : 1;
    added.name = info.name ? info.name : "";
    added.own_rank = info.rank;
    added.size = info.size;
    added.device = current_device();
    added.counts_links = false;
    if (has_hook_) {
      added.owner = Owner::UNDECIDED;
      ++undecided_;
    } else {
      if (!has_been_called_) {
        keep_broadcasts_traceable(info.hosts);
        traces_kernels_ = are_kernels_safe_to_trace(nccl_version);
      }
      record(added);
    }
    if (has_hook_ || added.recorded)
      note_gpu(has_hook_ ? hook_stem_ : added.recorded->rank->stem, added.device);
    if (info.hosts > 1 && (has_hook_ || added.recorded)) {
      links_.open(has_hook_ ? hook_stem_ : added.recorded->rank->stem);
      added.global_rank = (has_hook_ ? hook_place_ : added.recorded->rank->place).rank;
      added.counts_links = true;
      ++on_network_;
    }
    return index;
  }

  void remove(int index) {
    const Guard setup_guard(setup_mutex_), guard(Ring::mutex);
    Communicator& removed = communicators_[index];
    if (removed.recorded) operations_.retire(*removed.recorded), --direct_;
    removed.recorded.reset();
    if (removed.counts_links.exchange(false)) links_.forget(removed.group), --on_network_;
    if (removed.owner.exchange(Owner::NOBODY) == Owner::UNDECIDED) --undecided_;
  }

  Tag start_event(int index, const EventDescription& event, int type, int nccl_version) {
    using namespace EventType;
    Communicator& communicator = communicators_[index];
    const Tag parent = Handle(event.parent).ours();
    if (type == PROXY_STEP) return parent.kind == Tag::LINK ? parent : Tag();
    if (type == PROXY_OP) {
      if (event.proxy_op.pid != pid_ || !communicator.counts_links) return {};
      const Guard guard(Ring::mutex);
      const bool is_message = parent.kind == Tag::OPERATION
                                  ? operations_.is_message(parent.index)
                                  : parent.index == UNRECORDED_MESSAGE.index;
      return links_.find(communicator.group, communicator.global_rank, communicator.own_rank, event,
                         is_message);
    }
    const bool is_task = type & (COLLECTIVE | MESSAGE);
    const bool is_call = nccl_version == 4 ? is_task : type & (COLLECTIVE_CALL | MESSAGE_CALL);
    // NCCL read the mask before this event, so this call has kernel events only if they were on.
    const bool is_traced = traces_kernels_;
    if (is_call && communicator.owner == Owner::UNDECIDED)
      decide(communicator, event, type, nccl_version);
    if (is_call && !has_been_called_) has_been_called_ = true;
    if (communicator.owner != Owner::PLUGIN ||
        !(is_call || is_task || type & (GROUP | KERNEL_CHANNEL)))
      return {};

    const Guard guard(Ring::mutex);
    if (!communicator.recorded) return {};
    return record_event(operations_, *communicator.recorded, event, type, nccl_version, is_traced);
  }

  void record_state(Tag tag, int state, const uint64_t* argument) {
    if (tag.kind == Tag::LINK) return links_.count(tag.index, state);
    if (tag.kind != Tag::OPERATION || state != EventState::KERNEL_ENDED || !argument) return;
    const Guard guard(Ring::mutex);
    operations_.end_channel(tag.index, *argument);
  }

  // Records how the program ended, and waits briefly until the agent has sent that.
  void exit(int status) {
    const std::unique_lock setup_guard(setup_mutex_, std::try_to_lock);
    // A signal's handler may call exit on a thread that holds a lock.
    if (!setup_guard || ranks_.empty()) return;
    if (const auto guard = try_to_lock_rings(); guard && status == 0) {
      for (Communicator& each : communicators_) {
        if (!each.recorded) continue;
        const int64_t progress_ns = each.recorded->rank->ring->word(Word::PROGRESS_NS);
        if (monotonic_ns() - progress_ns < HUNG_AFTER_NS)
          operations_.close_all(*each.recorded, false);
      }
    }
    if (has_hook_) return;
    const int64_t deadline_ns = monotonic_ns() + FLUSH_LIMIT_NS;
    for (auto& [_, rank] : ranks_) {
      rank->note_ending(status & 0xFF, false);
      rank->ring->set_word(Word::CLOSING, 1);
    }
    for (auto& [_, rank] : ranks_) {
      while (!rank->ring->word(Word::FLUSHED) && monotonic_ns() < deadline_ns) usleep(5000);
    }
  }

  // Called for an error of ours. What is recorded already goes on.
  void give_up(const char* cause) {
    if (is_off_.exchange(true)) return;
    say("cannot record NCCL's calls (" + std::string(cause) + "). The job goes on, unobserved.");
  }

 private:
  enum class Owner { NOBODY, UNDECIDED, OTHER, PLUGIN };

  struct Communicator {
    std::atomic<Owner> owner{Owner::NOBODY};
    std::atomic<bool> counts_links{false};
    uint64_t id = 0, group = 0;
    std::string name;
    int own_rank = 0, global_rank = 0, size = 0, device = 0;
    std::unique_ptr<RecordedCommunicator> recorded;  // changed under both locks
  };

  static std::unique_lock<std::mutex> try_to_lock_rings() {
    std::unique_lock guard(Ring::mutex, std::defer_lock);
    for (int tries = 0; tries < 20 && !guard.try_lock(); ++tries) usleep(1000);
    return guard;
  }

  // Beside a hook, a communicator is ours if its first call does not come from the framework.
  void decide(Communicator& communicator, const EventDescription& event, int type, int version) {
    const CallingLibraries libraries = CallingLibraries::find();
    const Guard guard(setup_mutex_);
    if (communicator.owner != Owner::UNDECIDED) return;
    communicator.owner = Owner::OTHER;
    --undecided_;
    const auto made_it = [&](const std::string& part) { return libraries.include(part); };
    if (libraries.caller.empty() || std::any_of(hooked_.begin(), hooked_.end(), made_it)) return;
    record(communicator);
    // Kernel events are for all communicators, and NCCL can miscount on one that ran without them.
    // So they are turned on only at the process's first call, if that is a plain collective.
    const bool is_plain = type == EventType::COLLECTIVE || (type == EventType::COLLECTIVE_CALL &&
                                                            !event.collective_call.is_captured);
    if (communicator.recorded && is_plain && !has_been_called_.exchange(true))
      traces_kernels_ = are_kernels_safe_to_trace(version);
  }

  // The rank that owns a communicator, or null if that has members outside the job.
  RankFiles* rank_for(const Communicator& communicator) {
    if (is_off_ || (has_hook_ && communicator.size > hook_place_.world_size)) return nullptr;
    const std::optional<Place> launched =
        has_hook_ || is_below_a_rank() ? std::nullopt : place_from_launcher();
    if (!has_hook_ && !(launched && communicator.size <= launched->world_size))
      is_by_device_ = true;
    const int device = is_by_device_ && !has_hook_ ? communicator.device : ANY_DEVICE;
    RankFiles* earlier = nullptr;
    for (const int key : {device, ANY_DEVICE})
      if (!earlier && ranks_.count(key)) earlier = ranks_[key];
    if (earlier && communicator.size <= earlier->place.world_size) return earlier;

    if (has_hook_) {
      files_.push_back(RankFiles::beside_hook(hook_place_, hook_stem_));
    } else if (is_by_device_) {
      const Place place{communicator.own_rank, communicator.size};
      files_.push_back(RankFiles::alone(place, "nccl-" + hexadecimal(communicator.id)));
    } else {
      files_.push_back(RankFiles::alone(*launched, ""));
    }
    ranks_.erase(ANY_DEVICE);
    RankFiles* rank = ranks_[device] = files_.back().get();
    if (earlier) move_communicators(earlier);
    return rank;
  }

  // Ends a rank whose process has joined a larger job, and gives that job its communicators.
  void move_communicators(RankFiles* earlier) {
    for (Communicator& each : communicators_) {
      if (!each.recorded || each.recorded->rank != earlier) continue;
      {
        const Guard guard(Ring::mutex);
        operations_.close_all(*each.recorded, false);
      }
      // A hook that leaves a job leaves its numbering too.
      if (earlier->is_beside_hook) each.owner = Owner::OTHER;
      if (!earlier->is_beside_hook) record(each);
    }
    if (!earlier->is_beside_hook) earlier->note_ending(0, true);
  }

  void record(Communicator& communicator) {
    RankFiles* rank = rank_for(communicator);
    for (const Communicator& each : communicators_) {  // one rank cannot be two of its members
      const bool is_twin = &each != &communicator && each.recorded && each.id == communicator.id;
      if (is_twin && each.recorded->rank == rank) rank = nullptr;
    }
    if (!rank) return static_cast<void>(communicator.owner = Owner::OTHER);
    describe(communicator, *rank);
    const Guard guard(Ring::mutex);
    if (!communicator.recorded) {
      communicator.recorded = std::make_unique<RecordedCommunicator>();
      communicator.recorded->group = communicator.group;
      communicator.recorded->own_rank = communicator.own_rank;
      communicator.recorded->size = communicator.size;
      ++direct_;
    }
    operations_.attach(*communicator.recorded, *rank);
    communicator.owner = Owner::PLUGIN;
  }

  // Tells the agent whose health to watch. A hook's notes take it too: each line is one append.
  void note_gpu(const std::string& stem, int device) {
    if (!noted_gpus_.emplace(stem, device).second) return;
    const std::string fields = describe_gpu(device);
    if (!fields.empty()) append_line(stem + NOTES_SUFFIX, "[\"gpu\",{" + fields + "}]\n");
  }

  // NCCL does not tell who the other members are, so the server joins their notes.
  static void describe(const Communicator& communicator, RankFiles& rank) {
    const std::string id = std::to_string(communicator.group);
    const std::string name = quoted("nccl-" + hexadecimal(communicator.id).substr(0, 8));
    const std::string description = quoted(communicator.name.substr(0, 200));
    const bool is_world = !rank.is_beside_hook && communicator.size == rank.place.world_size;
    if (is_world) {
      rank.note("group", "\"id\":" + id + ",\"name\":" + name + ",\"members\":\"0" +
                             (communicator.size > 2 ? "-" : ",") +
                             std::to_string(communicator.size - 1) +
                             "\",\"backend\":\"nccl\",\"description\":" + description);
    }
    if (is_world && communicator.own_rank == rank.place.rank) return;
    rank.note_of_rank("member", "\"group\":" + id + ",\"name\":" + name +
                                    ",\"index\":" + std::to_string(communicator.own_rank) +
                                    ",\"size\":" + std::to_string(communicator.size) +
                                    ",\"description\":" + description +
                                    ",\"is_world\":" + (is_world ? "true" : "false"));
  }

  static std::string hexadecimal(uint64_t number) {
    char text[17];
    snprintf(text, sizeof text, "%016" PRIx64, number);
    return text;
  }

  static constexpr int ANY_DEVICE = -1;
  std::set<std::pair<std::string, int>> noted_gpus_;

  const pid_t pid_ = getpid();
  std::mutex setup_mutex_;  // for what touches files; taken before Ring::mutex
  std::atomic<bool> has_hook_{false}, is_off_{false}, has_been_called_{false},
      traces_kernels_{false};
  std::atomic<int> undecided_{0}, direct_{0}, on_network_{0};  // communicators
  bool is_by_device_ = false;  // no launcher numbers the ranks, so each device is one
  std::string hook_stem_;
  Place hook_place_;
  std::vector<std::string> hooked_{std::begin(HOOKED_LIBRARIES), std::end(HOOKED_LIBRARIES)};
  std::vector<std::unique_ptr<RankFiles>> files_;  // of all ranks that this process has been
  std::map<int, RankFiles*> ranks_;                // the present ones, by device
  Communicator communicators_[Tag::INDICES];
  Operations operations_;
  Links links_;
};

}  // namespace rankwatch
