// Reads the small text files in which Linux describes the machine and the process.
#pragma once

#include <cstdio>
#include <memory>
#include <string>

namespace jaxrnn {

// Returns the text of a file, or an empty string if it cannot be read.
inline std::string ReadSystemFile(const std::string& path) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "re"), close);
  std::string text;
  char block[256];
  while (file && std::fgets(block, sizeof(block), file.get())) text += block;
  return text;
}

}  // namespace jaxrnn
