#include "miopen/handlers.h"

namespace jaxrnn::miopen {

Registrations Handlers() { return {}; }

std::string Fault() { return "this version does not include it"; }

}  // namespace jaxrnn::miopen
