// A stand-in for libcutensor.so.2 on the simulator, for float32 alone. It computes on the host.
// It is as old as the versions without 9X16BF, and refuses 3XTF32 as if the GPU were too old for it.
#include <stddef.h>
#include <stdint.h>

#include <map>
#include <vector>

enum Status { SUCCESS = 0, INVALID_VALUE = 7, NOT_SUPPORTED = 15 };
const int R_32F = 0, OP_IDENTITY = 1, ALGO_DEFAULT = -1, JIT_MODE_NONE = 0, WORKSPACE_MAX = 3;
const uint64_t WORKSPACE_BYTES = 512;

struct Tensor { std::vector<int64_t> extents, strides; };
struct Operation {
  std::map<int32_t, int64_t> extents;
  std::vector<std::map<int32_t, int64_t>> strides;  // of each tensor by mode, the output last

  bool add(const Tensor* tensor, const int32_t* modes) {
    strides.emplace_back();
    for (size_t axis = 0; axis < tensor->extents.size(); axis++) {
      strides.back()[modes[axis]] = tensor->strides[axis];
      if (extents.emplace(modes[axis], tensor->extents[axis]).first->second != tensor->extents[axis]) return false;
    }
    return true;
  }
};
static int token, full_precision, emulated;

extern "C" {
int gpusimFinish();
int gpusimHostPointer(float** host, const void* device);

const void* CUTENSOR_COMPUTE_DESC_32F = &full_precision;
const void* CUTENSOR_COMPUTE_DESC_3XTF32 = &emulated;

static int run(Operation* plan, float alpha, std::vector<const void*> addresses) {
  std::vector<float*> data(addresses.size());
  for (size_t i = 0; i < data.size(); i++)
    if (gpusimHostPointer(&data[i], addresses[i])) return INVALID_VALUE;
  gpusimFinish();
  int64_t points = 1;
  for (auto [mode, extent] : plan->extents) points *= extent;
  std::map<float*, double> sums;
  for (int64_t point = 0; point < points; point++) {
    std::vector<float*> at = data;
    int64_t rest = point;
    for (auto [mode, extent] : plan->extents) {
      for (size_t i = 0; i < at.size(); i++) at[i] += rest % extent * plan->strides[i][mode];
      rest /= extent;
    }
    sums[at.back()] += double(alpha) * *at[0] * (at.size() == 3 ? *at[1] : 1);
  }
  for (auto [place, sum] : sums) *place = sum;
  return SUCCESS;
}

size_t cutensorGetVersion() { return 20001; }
const char* cutensorGetErrorString(int status) { return status == NOT_SUPPORTED ? "not supported" : "invalid"; }
int cutensorCreate(void** handle) { return *handle = &token, SUCCESS; }

int cutensorCreateTensorDescriptor(void*, Tensor** made, uint32_t rank, const int64_t* extents,
                                   const int64_t* strides, int type, uint32_t alignment) {
  if (type != R_32F) return NOT_SUPPORTED;
  *made = new Tensor{{extents, extents + rank}, {strides, strides + rank}};
  return alignment == 256 ? SUCCESS : INVALID_VALUE;
}

int cutensorCreatePermutation(void*, Operation** made, Tensor* a, const int32_t* a_modes, int a_op, Tensor* b,
                              const int32_t* b_modes, const void* compute) {
  *made = new Operation;
  bool valid = a_op == OP_IDENTITY && compute == &full_precision;
  return valid && (*made)->add(a, a_modes) && (*made)->add(b, b_modes) ? SUCCESS : INVALID_VALUE;
}

int cutensorCreateContraction(void*, Operation** made, Tensor* a, const int32_t* a_modes, int a_op, Tensor* b,
                              const int32_t* b_modes, int b_op, Tensor* c, const int32_t*, int c_op, Tensor* d,
                              const int32_t* d_modes, const void* compute) {
  if (compute != &full_precision) return NOT_SUPPORTED;
  Operation* op = *made = new Operation;
  bool valid = a_op == OP_IDENTITY && b_op == OP_IDENTITY && c_op == OP_IDENTITY && c == d;
  return valid && op->add(a, a_modes) && op->add(b, b_modes) && op->add(d, d_modes) ? SUCCESS : INVALID_VALUE;
}

int cutensorCreatePlanPreference(void*, void** made, int algorithm, int jit) {
  return *made = &token, algorithm == ALGO_DEFAULT && jit == JIT_MODE_NONE ? SUCCESS : INVALID_VALUE;
}

int cutensorEstimateWorkspaceSize(void*, Operation*, void*, int preference, uint64_t* bytes) {
  return *bytes = WORKSPACE_BYTES, preference == WORKSPACE_MAX ? SUCCESS : INVALID_VALUE;
}

int cutensorCreatePlan(void*, Operation** made, Operation* operation, void*, uint64_t) {
  return *made = new Operation(*operation), SUCCESS;
}

int cutensorPermute(void*, Operation* plan, const float* alpha, const void* a, void* b, void* stream) {
  return stream ? INVALID_VALUE : run(plan, *alpha, {a, b});
}

int cutensorContract(void*, Operation* plan, const float* alpha, const void* a, const void* b, const float* beta,
                     const void* c, void* d, void* workspace, uint64_t bytes, void* stream) {
  bool valid = *beta == 0 && c == d && workspace && bytes == WORKSPACE_BYTES && !stream;
  return valid ? run(plan, *alpha, {a, b, d}) : INVALID_VALUE;
}

int cutensorDestroyTensorDescriptor(Tensor* tensor) { return delete tensor, SUCCESS; }
int cutensorDestroyOperationDescriptor(Operation* operation) { return delete operation, SUCCESS; }
int cutensorDestroyPlanPreference(void*) { return SUCCESS; }
int cutensorDestroyPlan(Operation* plan) { return delete plan, SUCCESS; }
}
