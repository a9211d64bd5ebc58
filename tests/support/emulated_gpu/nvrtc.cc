// NVRTC over the emulator. It hands the real kernel source to the host's compiler, with device.h
// replaced by ours. The image that it returns is the path of the resulting library.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "calls.h"

struct _nvrtcProgram {
  std::string source;
  std::map<std::string, std::string> headers;
  std::string library, log;
};

namespace emulator {
namespace {

namespace fs = std::filesystem;

std::string compiler, folder;

std::string Read(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

// Libraries stay on disk under the hash of their source.
bool CompileForHost(_nvrtcProgram& program) {
  program.headers["cuda/kernels/device.h"] = "#include \"emulated_gpu/device.h\"\n";
  program.headers["kernel.cc"] =
      program.source +
      "template <typename A> void Call(void (*kernel)(A), const void* a) { kernel(*(A*)a); }\n"
      "extern \"C\" void entry(const void* a) { Call(jaxrnn::cuda::jaxrnn_kernel, a); }\n"
      "extern \"C\" const char source[] = R\"source(" +
      program.source + ")source\";\n";
  std::string all = compiler;
  for (const auto& [name, text] : program.headers) all += text;
  const fs::path library = folder / fs::path(std::to_string(std::hash<std::string>()(all)) + ".so");
  program.library = library;
  if (fs::exists(library)) return true;
  std::string pattern = folder + "/XXXXXX";
  const fs::path work = mkdtemp(pattern.data());
  fs::create_directories(work / "cuda/kernels");
  for (const auto& [name, text] : program.headers) std::ofstream(work / name) << text;
  const std::string command = "cd '" + work.string() + "' && " + compiler + " >log 2>&1";
  const bool compiled = std::system(command.c_str()) == 0;
  program.log = Read(work / "log");
  if (compiled) fs::rename(work / "kernel.so", library);
  fs::remove_all(work);
  return compiled;
}

int CopyOut(const std::string& text, char* to) { return std::strcpy(to, text.c_str()), kOk; }

}  // namespace

// `command` turns kernel.cc into kernel.so.
EXPORT void emulator_configure(const char* command, const char* cache) {
  compiler = command, folder = cache;
}

EXPORT const char* nvrtcGetErrorString(int) { return "NVRTC_ERROR_COMPILATION"; }

EXPORT int nvrtcVersion(int* major, int* minor) {
  EMULATOR_ENTER();
  const int version = Setting("nvrtc version", 13000);
  return *major = version / 1000, *minor = version % 1000 / 10, kOk;
}

constexpr int kArchitectures[] = {80, 86, 89, 90, 100};

EXPORT int nvrtcGetNumSupportedArchs(int* count) {
  EMULATOR_ENTER();
  return *count = std::size(kArchitectures), kOk;
}

EXPORT int nvrtcGetSupportedArchs(int* known) {
  EMULATOR_ENTER();
  return std::copy(std::begin(kArchitectures), std::end(kArchitectures), known), kOk;
}

EXPORT int nvrtcCreateProgram(_nvrtcProgram** program, const char* source, const char*, int count,
                              const char* const* texts, const char* const* names) {
  EMULATOR_ENTER();
  *program = new _nvrtcProgram{source, {}, "", ""};
  for (int n = 0; n < count; ++n) (*program)->headers[names[n]] = texts[n];
  return ++ledger["live programs"], kOk;
}

EXPORT int nvrtcDestroyProgram(_nvrtcProgram** program) {
  fake::Lock lock(fake::mutex);
  return delete *program, --ledger["live programs"], kOk;
}

EXPORT int nvrtcCompileProgram(_nvrtcProgram* program, int, const char* const*) {
  EMULATOR_ENTER_SLOW_CALL();
  return CompileForHost(*program) ? kOk : kFailed;
}

#define EMULATOR_OUTPUT(Name, field)                                      \
  EXPORT int nvrtcGet##Name##Size(_nvrtcProgram* program, size_t* size) { \
    EMULATOR_ENTER();                                                     \
    return *size = program->field.size() + 1, kOk;                        \
  }                                                                       \
  EXPORT int nvrtcGet##Name(_nvrtcProgram* program, char* text) {         \
    EMULATOR_ENTER();                                                     \
    return CopyOut(program->field, text);                                 \
  }
EMULATOR_OUTPUT(ProgramLog, log)
EMULATOR_OUTPUT(CUBIN, library)
EMULATOR_OUTPUT(PTX, library)

}  // namespace emulator
