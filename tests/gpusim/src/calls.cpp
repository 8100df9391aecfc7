#include "calls.h"

#include <unistd.h>

#include <utility>

namespace calls {

namespace {

std::string& fields = *new std::string;  // never destroyed: other threads may still call in as the process ends

// cuMemAlloc for cuMemAlloc_v2, as the documentation and cuda-bindings name it.
std::string plain_name(const std::string& function) { return function.substr(0, function.find('_')); }

}  // namespace

void note(const char* field, u64 value) {
  if (!settings().log.empty()) fields += format(", \"%s\": %lu", field, value);
}

void note(const char* field, const std::string& value) {
  if (!settings().log.empty()) fields += format(", \"%s\": \"%s\"", field, value.c_str());
}

void log(const char* function, int gpu, int result) {
  if (settings().log.empty()) return;
  append(settings().log, format("{\"call\": \"%s\", \"result\": %d, \"process\": %d, \"thread\": %d, \"gpu\": %d%s}\n",
                                plain_name(function).c_str(), result, getpid(), gettid(), gpu, std::exchange(fields, "").c_str()));
}

void fail_if_told(const char* function) {
  if (settings().failure && plain_name(function) == settings().failing_call) throw Failure{settings().failure};
}

}  // namespace calls
