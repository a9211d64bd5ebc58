// Loads a GPU library's functions at run time, and calls them with their errors checked. Each
// library has a table of functions, which is a struct with:
//
//   Handle, Stream            the vendor's types
//   kName, kNeeds             for messages: the library, and what must be installed
//   Load()                    fills the table in, and `versions`, which names the library found
//   Check(function, status)   turns a status into an error
//   CreateHandle, SetStream
//   Synchronize, CopyToHost   both wait for all the work on the stream
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <type_traits>

#include "runtime/errors.h"
#include "runtime/shared_library.h"

// For a list of functions: declares each as a member, and finds each member in `library`.
#define JAXRNN_DECLARE(Result, name, ...) Result (*name)(__VA_ARGS__) = nullptr;
#define JAXRNN_FIND(Result, name, ...) JAXRNN_TRY(library.Find(#name, name));

// Call one of `api`'s functions. The first gives its error; the second returns it from the caller.
#define JAXRNN_CHECKED(api, function, ...) (api).Check(#function, (api).function(__VA_ARGS__))
#define JAXRNN_CALL(...) JAXRNN_TRY(JAXRNN_CHECKED(__VA_ARGS__))

// Gives `owner` a new descriptor, made by `<prefix>Create<Kind>Descriptor`.
#define JAXRNN_CREATE(api, prefix, Kind, owner)                         \
  JAXRNN_TRY(::jaxrnn::Create(api, #prefix "Create" #Kind "Descriptor", \
                              (api).prefix##Create##Kind##Descriptor,   \
                              (api).prefix##Destroy##Kind##Descriptor, owner))

namespace jaxrnn {

// Loads the libraries at the first success. A failure is not remembered, since JAX brings its own
// copies into the process only when its back end starts.
template <typename Api>
ffi::Error LoadApi(const Api*& api) {
  static std::mutex mutex;
  static std::optional<Api> loaded;
  std::lock_guard<std::mutex> lock(mutex);
  if (!loaded) {
    Api found;
    if (ffi::Error error = found.Load(); error.failure()) {
      return {ffi::ErrorCode::kFailedPrecondition,
              Concat("it needs ", Api::kNeeds, ", but ", error.message())};
    }
    loaded = found;
  }
  api = &*loaded;
  return ffi::Error::Success();
}

// Returns why the libraries cannot be used, or an empty string.
template <typename Api>
std::string WhyUnavailable() {
  const Api* api = nullptr;
  return LoadApi(api).message();
}

// Returns the library's version, or an empty string if it is unavailable. Records of trials are
// stored under this, so it leaves out the driver, in which the hosts of one job may differ.
template <typename Api>
std::string VersionsOf() {
  const Api* api = nullptr;
  return LoadApi(api).success() ? api->versions : "";
}

// Destroys a descriptor. It ignores a failure, which has no remedy and nobody to tell.
template <typename Desc, typename Status>
struct Destroyer {
  Status (*destroy)(Desc) = nullptr;
  void operator()(Desc desc) const { destroy(desc); }
};

template <typename Desc, typename Status>
using Owned = std::unique_ptr<std::remove_pointer_t<Desc>, Destroyer<Desc, Status>>;

template <typename Api, typename Desc, typename Status>
ffi::Error Create(const Api& api, const char* name, Status (*create)(Desc*),
                  Status (*destroy)(Desc), Owned<Desc, Status>& owner) {
  Desc desc = nullptr;
  JAXRNN_TRY(api.Check(name, create(&desc)));
  owner = Owned<Desc, Status>(desc, {destroy});
  return ffi::Error::Success();
}

}  // namespace jaxrnn
