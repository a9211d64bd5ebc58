// Holds the functions and constants in namespace `ours` against the vendor's own declarations.
#pragma once

#include <string_view>
#include <type_traits>

// One of our types, with the vendor's enumerations in place of ours.
template <typename T>
struct Theirs {
  using type = T;
};

template <typename Result, typename... Arguments>
struct Theirs<Result (*)(Arguments...)> {
  using type = typename Theirs<Result>::type (*)(typename Theirs<Arguments>::type...);
};

#define SAME_ENUM(Ours, Real)                        \
  static_assert(sizeof(ours::Ours) == sizeof(Real)); \
  template <>                                        \
  struct Theirs<ours::Ours> {                        \
    using type = Real;                               \
  };

// A name that the headers turn into another is not the symbol that a program would link to.
#define SPELLING(name) #name
#define SAME_FUNCTION(Result, name, ...)                                                    \
  static_assert(std::is_same_v<Theirs<decltype(ours::Api::name)>::type, decltype(&::name)>, \
                #name);                                                                     \
  static_assert(std::string_view(#name) == SPELLING(name), #name);

#define SAME_CONSTANT(name, real)                                                              \
  static_assert(static_cast<long>(ours::name) == static_cast<long>(real), #name);              \
  static_assert(                                                                               \
      std::is_same_v<Theirs<std::remove_const_t<decltype(ours::name)>>::type, decltype(real)>, \
      #name);
