#include "common/wires.h"

#include "common/macros.h"
#include "common/suggest.h"

const rumor_wire rumor_wires[] = {
    {.name = "fp32", .dtype = RUMOR_FP32, .block_values = 1, .block_bytes = 4},
    {.name = "bf16", .dtype = RUMOR_BF16, .block_values = 1, .block_bytes = 2},
    {.name = "fp16", .dtype = RUMOR_FP16, .block_values = 1, .block_bytes = 2},
    {.name = "int8", .dtype = RUMOR_FP32, .block_values = 32, .block_bytes = 34, .code_bits = 8},
    {.name = "int4", .dtype = RUMOR_FP32, .block_values = 32, .block_bytes = 18, .code_bits = 4},
};
const size_t rumor_wire_count = RUMOR_COUNT(rumor_wires);

rumor_status rumor_wire_find(const char *name, const rumor_wire **out, rumor_error *err)
{
    size_t index = 0;
    RUMOR_TRY(RUMOR_CHOOSE("sync.wire", "type", name, rumor_wires, &index, err));
    *out = &rumor_wires[index];
    return RUMOR_OK;
}
