// A rank's ring and notes. Beside a framework's hook they are a second pair, which the agent merges
// into the hook's, so that neither writer waits for the other.
#pragma once
#include "job_folder.h"

namespace rankwatch {

// Opens it each time: a descriptor that the program closed could come to mean its own file.
inline bool append_line(const std::string& path, const std::string& line) {
  const int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file < 0) return false;
  const bool is_written = write(file, line.data(), line.size()) == ssize_t(line.size());
  close(file);
  return is_written;
}

class RankFiles {
 public:
  // For a process that only the plugin watches. `launch` is empty if the launcher tells it.
  static std::unique_ptr<RankFiles> alone(Place place, const std::string& launch) {
    const std::vector<std::string> folders = job_folders();
    for (size_t index = 0;; ++index) {
      const std::string stem =
          folders.at(index) + "/" + std::to_string(getpid()) + "-" + std::to_string(monotonic_ns());
      try {
        return std::unique_ptr<RankFiles>(new RankFiles(place, stem, false, launch));
      } catch (const std::system_error&) {
        rmdir(folders[index].c_str());
        if (index + 1 == folders.size()) throw;
      }
    }
  }

  static std::unique_ptr<RankFiles> beside_hook(Place place, const std::string& stem) {
    return std::unique_ptr<RankFiles>(new RankFiles(place, stem, true, ""));
  }

  void note(const char* kind, const std::string& fields) {
    const std::string line = "[\"" + std::string(kind) + "\",{" + fields + "}]\n";
    const bool fits = (notes_bytes_ += line.size()) <= MAX_NOTES_BYTES;
    const bool is_written = fits && append_line(notes_path_, line);
    if (is_written || !ring) return;
    const Guard guard(Ring::mutex);
    ring->count(Word::LOST, 1);
    ring->count(Word::INCOMPLETE, 1);
  }

  void note_of_rank(const char* kind, const std::string& fields) {
    note(kind, "\"rank\":" + std::to_string(place.rank) + "," + fields);
  }

  // `has_left` says that the process goes on, as a rank of a larger job.
  void note_ending(int status, bool has_left) {
    const std::string now_us = std::to_string(monotonic_ns() / 1000);
    note_of_rank("ending", "\"script_ended_us\":" + now_us + ",\"code\":" + std::to_string(status) +
                               (has_left ? ",\"exited_us\":" + now_us : ""));
  }

  const Place place;
  const std::string stem;  // of the ring by which the agent knows this rank
  const bool is_beside_hook;
  std::unique_ptr<Ring> ring;
  int operations_on_device = 0;

 private:
  RankFiles(Place place, const std::string& stem, bool is_beside_hook, const std::string& launch)
      : place(place), stem(stem), is_beside_hook(is_beside_hook) {
    const std::string path = stem + (is_beside_hook ? DIRECT_SUFFIX : RING_SUFFIX);
    const std::string draft = stem + ".new";
    notes_path_ = (is_beside_hook ? path : stem) + NOTES_SUFFIX;
    const uint64_t log_slots = asked_log_slots();
    check_room(folder_of(stem), ring_bytes(log_slots), std::min(place.world_size, USUAL_HOST_RANKS),
               notes_path_.substr(stem.size()));
    try {
      create_file(notes_path_);
      if (!is_beside_hook) note_joining(launch);
      create_ring(draft, log_slots);
      if (rename(draft.c_str(), path.c_str()) != 0) fail(path);
    } catch (...) {
      unlink(draft.c_str());
      unlink(notes_path_.c_str());
      throw;
    }
    if (is_beside_hook) {
      Ring(stem + RING_SUFFIX).set_word(Word::HAS_DIRECT_RING, 1);
    } else {
      start_agent(folder_of(stem));
    }
  }

  void note_joining(const std::string& launch) {
    note_of_rank("join", "\"world_size\":" + std::to_string(place.world_size) +
                             ",\"pid\":" + std::to_string(getpid()) +
                             ",\"joined_us\":" + std::to_string(monotonic_ns() / 1000) +
                             ",\"launch\":" + quoted(launch) +
                             ",\"report\":" + quoted(variable("RANKWATCH_REPORT")) +
                             ",\"variables\":" + reported_variables());
  }

  static uint64_t asked_log_slots() {
    const int asked = number_in("RANKWATCH_RING_EVENTS");
    return asked >= FEWEST_EVENTS && asked <= MOST_EVENTS ? asked : LOG_SLOTS;
  }

  static uint64_t ring_bytes(uint64_t log_slots) {
    return BYTES_WITHOUT_LOG + log_slots * sizeof(Record);
  }

  void create_ring(const std::string& path, uint64_t log_slots) {
    allocate_file(path, ring_bytes(log_slots));
    uint64_t header[HEADER_BYTES / 8] = {};
    header[Word::MAGIC] = MAGIC;
    header[Word::VERSION] = VERSION;
    header[Word::LOG_SLOTS] = log_slots;
    header[Word::OPEN_SLOTS] = OPEN_SLOTS;
    header[Word::LANE_SLOTS] = LANE_SLOTS;
    header[Word::POLLED_NS] = INT64_MAX;  // NCCL's own thread polls the device, without a pause
    if (write(OpenFile(path, O_WRONLY).number, header, sizeof header) != sizeof header) fail(path);
    ring = std::make_unique<Ring>(path);
    for (uint64_t slot = 0; slot < OPEN_SLOTS; ++slot)
      ring->give_back(SlotTable::OPEN, OPEN_OFFSET + slot * sizeof(Record));
  }

  std::string notes_path_;
  uint64_t notes_bytes_ = 0;
};

}  // namespace rankwatch
