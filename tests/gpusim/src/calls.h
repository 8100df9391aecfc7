// The log of driver calls, and the failure that GPUSIM_FAIL injects. Use them under the driver's lock.
#pragma once
#include "common.h"

namespace calls {

// Adds a field to the line of the call in progress.
void note(const char* field, u64 value);
void note(const char* field, const std::string& value);

// Ends that line. `gpu` is that of the thread's context, or -1.
void log(const char* function, int gpu, int result);

void fail_if_told(const char* function);

}  // namespace calls
