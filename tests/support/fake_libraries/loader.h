// Comes before the handlers' sources and sends their `dlopen` to the fake. Nothing is loaded
// under a vendor's soname, so the rest of the process cannot mistake the double for a GPU.
#pragma once

#include <dlfcn.h>

void* FakeDlopen(const char* soname, int flags);
#define dlopen FakeDlopen
