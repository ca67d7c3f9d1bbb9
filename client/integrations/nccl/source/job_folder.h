// Creates files in the job's folder and starts its agent, as job_folder.py and launcher.py do.
#pragma once
#include <dirent.h>
#include <fnmatch.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <sys/wait.h>

#include <cinttypes>
#include <csignal>

#include "environment.h"
#include "ring.h"

namespace rankwatch {

[[noreturn]] inline void fail(const std::string& path, int cause = errno) {
  throw std::system_error(cause, std::generic_category(), path);
}

class OpenFile {
 public:
  OpenFile(const std::string& path, int flags)
      : number(open(path.c_str(), flags | O_CLOEXEC, 0600)) {
    if (number < 0) fail(path);
  }
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() { close(number); }
  const int number;
};

inline std::string host_name() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

// Where the job's folder may be on this host, best first.
inline std::vector<std::string> job_folders() {
  struct stat status = {};
  stat("/proc/self/ns/pid", &status);
  uint64_t id = strtoull(variable(JOB_ID_VARIABLE).c_str(), nullptr, 16);
  for (const unsigned char each : host_name() + std::to_string(status.st_ino))
    id = (id ^ each) * FOLDER_ID_FACTOR;
  char name[64];
  snprintf(name, sizeof name, "/rankwatch-%u-%016" PRIx64, getuid(), id);
  std::vector<std::string> folders;
  const std::string bases = variable(BASE_FOLDERS_VARIABLE) + "\n";
  for (size_t at = 0; at + 1 < bases.size(); at = bases.find('\n', at) + 1)
    folders.push_back(bases.substr(at, bases.find('\n', at) - at) + name);
  return folders;
}

inline std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

// Creates an empty private file, and its folder if need be.
inline void create_file(const std::string& path) {
  const std::string folder = folder_of(path);
  for (int tries = 0; tries < 3; ++tries) {  // an agent that is leaving may remove the folder
    struct stat status;
    if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) fail(folder);
    if (lstat(folder.c_str(), &status) != 0) continue;
    if (!S_ISDIR(status.st_mode) || status.st_uid != getuid()) fail(folder, EACCES);
    const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file >= 0) return static_cast<void>(close(file));
  }
  fail(path);
}

inline int count_files(const std::string& folder, const std::string& suffix) {
  DIR* const listing = opendir(folder.c_str());
  if (!listing) return 0;
  int count = 0;
  while (const dirent* entry = readdir(listing))
    count += fnmatch(("*" + suffix).c_str(), entry->d_name, 0) == 0;
  closedir(listing);
  return count;
}

// Fails rather than take room that the job may need. Each of the host's ranks will make a file of
// this size, after one that ends in `suffix`. Free space is read first, so none is counted twice.
inline void check_room(const std::string& folder, uint64_t size_bytes, int host_ranks = 1,
                       const std::string& suffix = NOTES_SUFFIX) {
  struct statvfs space = {};
  statvfs(folder_of(folder).c_str(), &space);
  const int files_to_come = std::max(1, host_ranks - count_files(folder, suffix));
  const double all_bytes = 1.0 * space.f_blocks * space.f_frsize;
  const double left_bytes = 1.0 * space.f_bavail * space.f_frsize - files_to_come * size_bytes;
  if (space.f_blocks && left_bytes < std::min<double>(SPARE_BYTES, all_bytes * SPARE_SHARE))
    fail(folder, ENOSPC);
}

// Creates a file of zeros.
inline void allocate_file(const std::string& path, uint64_t size_bytes) {
  create_file(path);
  const OpenFile file(path, O_RDWR);
  // Without fallocate, a later write could raise SIGBUS.
  if (const int cause = posix_fallocate(file.number, 0, size_bytes)) {
    unlink(path.c_str());
    fail(path, cause);
  }
}

inline bool is_first_to_create(const std::string& path) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  return file >= 0 ? close(file) == 0 : errno != EEXIST;
}

// `rankwatch run` starts an agent too, but only on its own host.
inline void start_agent(std::string folder) {
  if (flock(OpenFile(folder, O_RDONLY | O_DIRECTORY).number, LOCK_SH | LOCK_NB) != 0) return;
  if (!is_first_to_create(folder + "/agent-started")) return;
  std::string python = variable("RANKWATCH_PYTHON"), home = variable("RANKWATCH_HOME");
  // Through the shell's `&`, it is no child of the program, which may wait for all of its own.
  const char* words[] = {"sh",           "-c",   "\"$@\" &",          "sh",
                         python.c_str(), "-c",   START_AGENT_PROGRAM, home.c_str(),
                         folder.c_str(), nullptr};
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  for (int number = 0; number < 3; ++number)
    posix_spawn_file_actions_addopen(&files, number, "/dev/null", O_RDWR, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t shell;
  if (posix_spawn(&shell, "/bin/sh", &files, &attributes, const_cast<char**>(words), environ) ==
      0) {
    while (waitpid(shell, nullptr, 0) < 0 && errno == EINTR) continue;
  }
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
}

}  // namespace rankwatch
