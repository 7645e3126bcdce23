#include "shardwise/layers/skip_init.h"

namespace shardwise {
namespace {

thread_local int skip_init_guards = 0;

}  // namespace

SkipInit::SkipInit() { ++skip_init_guards; }
SkipInit::~SkipInit() { --skip_init_guards; }
bool SkipInit::is_active() { return skip_init_guards > 0; }

}  // namespace shardwise
