// Hands the operations of PyTorch's NCCL groups to the trace. launches.py gives the reasons.
#pragma once
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "trace.h"

namespace rankwatch {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

// What a group's watchdog has noted. It never takes that back, though the job may go on.
class GroupErrors {
 public:
  explicit GroupErrors(BackendPtr backend) : backend_(std::move(backend)), known_(read()) {}

  const char* news() {
    Guard guard(mutex_);
    int earlier = std::exchange(known_, read());
    return known_ != earlier && known_ < static_cast<int>(std::size(NCCL_ERRORS))
               ? NCCL_ERRORS[known_]
               : nullptr;
  }

  // Before the group's teardown, so that its backend ends when and where it would without us.
  void let_go() {
    BackendPtr released;
    Guard guard(mutex_);
    released.swap(backend_);
  }

 private:
  int read() {
    try {
      return backend_ && is_supported_ ? static_cast<int>(backend_->getError()) : 0;
    } catch (const std::exception&) {
      is_supported_ = false;
      return 0;
    }
  }

  std::mutex mutex_;
  BackendPtr backend_;
  bool is_supported_ = true;
  int known_;
};

// One NCCL group's launches.
class Launches {
 public:
  // `is_eager`: it was connected at once, so its pairs of ranks have no communicators of their own.
  Launches(bool is_eager, bool waits_block) : is_eager_(is_eager), waits_block_(waits_block) {}

  // An operation that gets no task here ends as `unknown`.
  TaskPtr entering(Trace& trace, const OperationPtr& operation, c10d::ProcessGroup& group,
                   c10::Device device) {
    std::unique_lock lock(mutex_);
    if (TaskPtr batch = batch_) {
      lock.unlock();
      trace.add(*batch, operation);
      return batch;
    }
    bool is_batched = is_batching_;
    bool is_pair = operation->record.op >= FIRST_POINT_TO_POINT && !is_batched && !is_eager_;
    int ordinal = std::max<int>(device.index(), 0);
    try {
      LinePtr& known = lines_[{ordinal, is_pair ? operation->record.peer : NO_PEER}];
      if (!known) {
        auto errors =
            errors_.emplace_back(std::make_shared<GroupErrors>(group.getBackend(device.type())));
        known = trace.line(ordinal, [errors] { return errors->news(); });
      }
      LinePtr line = known;
      lock.unlock();
      TaskPtr task = trace.begin(line, operation);
      if (is_batched) lock.lock(), batch_ = task;
      return task;
    } catch (const CudaError&) {  // PyTorch's own call will say what is wrong, if anything is
      return nullptr;
    }
  }

  // Whether it is worth hearing of waits on the Work.
  bool returned(Trace& trace, Task& task, const WorkPtr& work, bool is_bucket) {
    if (is_batching_) return false;  // nothing is launched before the batch ends
    if (Probe probe = work ? make_probe(work, is_bucket) : nullptr) {
      trace.set_probe(task, std::move(probe));
      return true;
    }
    if (!work && task.is_collective) trace.mark(task, task.end);
    if (!task.end) trace.end(task, {});  // as for a send in a batch that C++ opened
    return false;
  }

  // Returns the task of the batch that was open until now, if there is one.
  TaskPtr set_batching(bool is_batching) {
    Guard guard(mutex_);
    is_batching_ = is_batching;
    return std::exchange(batch_, nullptr);
  }

  // An aborted kernel ends like any other, so this must come first.
  void aborting(Trace& trace) {
    trace.poll();
    std::unique_lock lock(mutex_);
    auto lines = lines_;
    lock.unlock();
    for (auto& [key, line] : lines) {
      if (line) trace.cut_off(*line, {State::FAILED, ABORTED});
    }
  }

  void let_go() {
    std::unique_lock lock(mutex_);
    auto errors = errors_;
    lock.unlock();
    for (auto& each : errors) each->let_go();
  }

  void note_gone() { *is_gone_ = true; }

 private:
  Probe make_probe(const WorkPtr& work, bool is_bucket) const {
    c10::intrusive_ptr<c10::ivalue::Future> result;
    try {
      result = work->getFutureResult();
    } catch (const std::exception&) {
    }
    if (!result) return nullptr;
    // A Work keeps its tensors. DDP never frees a bucket, and with blocking waits, where there is
    // no watchdog, the host does not run ahead.
    WorkPtr held = is_bucket || waits_block_ ? work : WorkPtr();
    return [result, held, is_gone = is_gone_]() -> std::optional<Outcome> {
      try {
        bool is_prompt = held && held->isCompleted();
        int64_t code = result->completed() ? result->value().toInt() : -1;
        if (code > 0) return Outcome{State::FAILED, code <= 2 ? NCCL_ERRORS[code] : "NCCL failed"};
        if (is_prompt || code == 0)
          return Outcome{State::COMPLETED, "", 0, Flag::LATE_END * !is_prompt};
      } catch (const std::exception&) {  // a broken device, which our own events report
        return Outcome{};
      }
      return *is_gone ? std::optional(Outcome{}) : std::nullopt;  // its watchdog has gone with it
    };
  }

  const bool is_eager_, waits_block_;
  std::shared_ptr<std::atomic<bool>> is_gone_ = std::make_shared<std::atomic<bool>>(false);
  std::mutex mutex_;
  std::map<std::pair<int, int>, LinePtr> lines_;  // by device and peer
  std::vector<std::shared_ptr<GroupErrors>> errors_;
  std::atomic<bool> is_batching_{false};
  TaskPtr batch_;
};

}  // namespace rankwatch
