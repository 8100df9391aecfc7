#include "common.h"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

std::string format(const char* pattern, ...) {
  char text[2048];
  va_list arguments;
  va_start(arguments, pattern);
  vsnprintf(text, sizeof text, pattern, arguments);
  va_end(arguments);
  return text;
}

void report(const std::string& message) { fprintf(stderr, "gpusim: %s\n", message.c_str()); }

void append(const std::string& path, const std::string& line) {
  int file = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (write(file, line.data(), line.size()) < 0) report("cannot write " + path);
  close(file);
}

static std::string variable(const char* name) { return getenv(name) ? getenv(name) : ""; }

static Settings read_settings() {
  std::string gpu = variable("GPUSIM_GPU");
  Settings found = gpu == "sm_80"   ? Settings{80, 108, 163 << 10, 80ull << 30}
                   : gpu == "sm_86" ? Settings{86, 82, 99 << 10, 24ull << 30}
                   : gpu == "sm_89" ? Settings{89, 128, 99 << 10, 24ull << 30}
                   : gpu == "sm_120" ? Settings{120, 170, 99 << 10, 32ull << 30}
                   : gpu == "sm_75" ? Settings{75, 40, 64 << 10, 16ull << 30}
                                    : Settings{90, 132, 227 << 10, 80ull << 30};
  if (u64 bytes = atoll(variable("GPUSIM_MEMORY").c_str())) found.memory = bytes;
  if (int version = atoi(variable("GPUSIM_DRIVER_VERSION").c_str())) found.driver_version = version;
  if (int count = atoi(variable("GPUSIM_GPUS").c_str())) found.gpus = count;
  std::string fail = variable("GPUSIM_FAIL");
  if (size_t equals = fail.find('='); equals != std::string::npos)
    found.failing_call = fail.substr(0, equals), found.failure = Result(atoi(&fail[equals + 1]));
  found.launch_blocking = variable("CUDA_LAUNCH_BLOCKING") == "1";
  found.log = variable("GPUSIM_LOG");
  found.stats = variable("GPUSIM_STATS");
  found.blocks = atoll(variable("GPUSIM_BLOCKS").c_str());
  found.whole = atoll(variable("GPUSIM_WHOLE").c_str());
  found.threads = atoi(variable("GPUSIM_THREADS").c_str());
  cpu_set_t cores;
  if (found.threads < 1) found.threads = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  return found;
}

const Settings& settings() {
  static const Settings& once = *new Settings(read_settings());
  return once;
}
