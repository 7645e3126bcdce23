#pragma once

// Published language models: loading, training and generation. Link `shardwise::models`.

#include "shardwise/models/adapter.h"
#include "shardwise/models/decoder.h"
#include "shardwise/models/generate.h"
#include "shardwise/models/pretrained.h"
#include "shardwise/shardwise.h"
