// A torch.distributed backend for CPU tensors that behaves as ProcessGroupNCCL does. A synchronous
// call runs on the current stream and returns no Work. Any other runs on the backend's own stream,
// `wait` only orders streams, and a watchdog completes the future result. Batches launch at their end.
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "gpu.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)
using namespace c10d;
using Tensors = std::vector<at::Tensor>;
using Future = c10::ivalue::Future;
using WorkPtr = c10::intrusive_ptr<Work>;
enum { NCCL_UINT8 = 1, NCCL_INT32 = 2, NCCL_INT64 = 4, NCCL_FLOAT32 = 7, NCCL_SUM = 0 };
using Error = ErrorType;

static Event* record(Stream* stream) {
  void* context;
  Event* event = nullptr;
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxPushCurrent_v2(context);
  bool failed = cuEventCreate(&event, 0) || cuEventRecord(event, stream);
  cuCtxPopCurrent_v2(&context);
  TORCH_CHECK(!failed, "CUDA error: an illegal memory access was encountered");
  return event;
}

struct StreamWork : Work {
  Event* end;
  Tensors outputs;
  c10::intrusive_ptr<Future> result_ = c10::make_intrusive<Future>(c10::AnyEnumType::get());
  StreamWork(Event* end, Tensors outputs) : end(end), outputs(outputs) {}
  bool isCompleted() override { return cuEventQuery(end) == 0; }
  void synchronize() override { cuStreamWaitEvent(standinCurrentStream(), end, 0); }
  bool wait(std::chrono::milliseconds) override { return synchronize(), true; }
  c10::intrusive_ptr<Future> getFutureResult() override { return result_; }

  // NCCL's future is complete at once, because its readers are kernels. Ours are on the CPU.
  c10::intrusive_ptr<Future> getFuture() override {
    auto future = c10::make_intrusive<Future>(c10::ListType::create(c10::TensorType::get()));
    std::thread([future, end = end, outputs = outputs] {
      while (cuEventQuery(end)) usleep(200);
      future->markCompleted(c10::IValue(outputs));
    }).detach();
    return future;
  }
};

struct Watchdog {
  std::mutex mutex;
  std::vector<std::pair<Event*, c10::intrusive_ptr<Future>>> works;
  std::atomic<Error> error{Error::SUCCESS};

  void run(Comm* comm) {
    int relaxed = 2, status;
    cuThreadExchangeStreamCaptureMode(&relaxed);
    for (;; usleep(100000)) {
      std::lock_guard lock(mutex);
      ncclCommGetAsyncError(comm, &status);
      if (status) error = Error::COMM_ERROR;
      std::erase_if(works, [&](auto& work) {
        if (!status && cuEventQuery(work.first)) return false;
        work.second->markCompleted(c10::IValue(status ? 2 : 0));
        return true;
      });
    }
  }
};

struct StandIn : Backend {
  Comm* comm;
  Stream* own_stream;
  Watchdog* watchdog = new Watchdog;
  bool is_coalescing = false;

  StandIn(const std::string& id, int rank, int size) : Backend(rank, size) {
    void* context;
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxPushCurrent_v2(context);
    cuStreamCreate(&own_stream, 1);
    cuCtxPopCurrent_v2(&context);
    TORCH_CHECK(!ncclCommInitRankConfig(&comm, size, *(const UniqueId*)id.data(), rank, nullptr));
    std::thread(&Watchdog::run, watchdog, comm).detach();
  }

  WorkPtr run(bool is_async, Tensors tensors, std::function<int(Stream*)> call) {
    for (auto& tensor : tensors)
      TORCH_CHECK_VALUE(tensor.is_contiguous(), "Tensors must be contiguous");
    Stream* stream = is_async ? own_stream : standinCurrentStream();
    if (is_async) cuStreamWaitEvent(stream, record(standinCurrentStream()), 0);
    TORCH_CHECK_WITH(DistBackendError, !call(stream), "NCCL error");
    if (!is_async || is_coalescing) return nullptr;
    auto work = c10::make_intrusive<StreamWork>(record(stream), tensors);
    std::lock_guard lock(watchdog->mutex);
    watchdog->works.emplace_back(work->end, work->result_);
    return work;
  }

  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& options) override {
    auto& tensor = tensors[0];
    auto kind = tensor.scalar_type();
    int dtype = kind == at::kFloat ? NCCL_FLOAT32 : kind == at::kInt ? NCCL_INT32 : NCCL_INT64;
    return run(options.asyncOp, tensors, [&](Stream* stream) {
      void* data = tensor.data_ptr();
      return ncclAllReduce(data, data, tensor.numel(), dtype, NCCL_SUM, comm, stream);
    });
  }

  // DDP reads these two on the CPU as it starts, so they wait.
  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& options) override {
    return run(options.asyncOp, tensors, [&](Stream* stream) {
      void* data = tensors[0].data_ptr();
      int status = ncclBroadcast(data, data, tensors[0].nbytes(), NCCL_UINT8, options.rootRank, comm, stream);
      return standinSynchronize(stream), status;
    });
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const AllgatherOptions& options) override {
    return run(options.asyncOp, outputs[0], [&](Stream* stream) {
      size_t bytes = inputs[0].nbytes();
      std::vector<char> all(size_ * bytes);
      int status = ncclAllGather(inputs[0].data_ptr(), all.data(), bytes, NCCL_UINT8, comm, stream);
      standinSynchronize(stream);
      for (int rank = 0; rank < size_; ++rank) memcpy(outputs[0][rank].data_ptr(), &all[rank * bytes], bytes);
      return status;
    });
  }

  WorkPtr barrier(const BarrierOptions& options) override {
    static float token;
    return run(options.asyncOp, {}, [&](Stream* stream) {
      int status = ncclAllReduce(&token, &token, 1, NCCL_FLOAT32, NCCL_SUM, comm, stream);
      return standinSynchronize(stream), status;
    });
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return run(true, tensors, [&](Stream* stream) {
      return ncclSend(tensors[0].data_ptr(), tensors[0].nbytes(), NCCL_UINT8, peer, comm, stream);
    });
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return run(true, tensors, [&](Stream* stream) {
      return ncclRecv(tensors[0].data_ptr(), tensors[0].nbytes(), NCCL_UINT8, peer, comm, stream);
    });
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { is_coalescing = true, ncclGroupStart(); }
  Error getError() override { return watchdog->error; }
  void abort() override { ncclCommAbort(comm); }

  WorkPtr endCoalescing() override {
    is_coalescing = false;
    return run(true, {}, [](Stream*) { return ncclGroupEnd(); });
  }
};

PYBIND11_MODULE(standin_backend, module) {
  pybind11::enum_<Error>(module, "Error", pybind11::module_local())
      .value("SUCCESS", Error::SUCCESS)
      .value("COMM_ERROR", Error::COMM_ERROR);
  auto base = pybind11::module_::import("torch._C._distributed_c10d").attr("Backend");
  pybind11::class_<StandIn, c10::intrusive_ptr<StandIn>>(module, "StandIn", base)
      .def(pybind11::init([](const std::string& id, int rank, int size) {
        return c10::make_intrusive<StandIn>(id, rank, size);
      }))
      .def("get_error", &StandIn::getError);
  module.def("unique_id", [] {
    UniqueId id;
    ncclGetUniqueId(&id);
    return pybind11::bytes(id.text, sizeof id.text);
  });
}
