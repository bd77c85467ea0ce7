#include "common/wires.h"

#include "common/macros.h"
#include "common/suggest.h"

const rumor_wire rumor_wires[] = {
    {"fp32", RUMOR_FP32, 1, 4},
    {"bf16", RUMOR_BF16, 1, 2},
    {"fp16", RUMOR_FP16, 1, 2},
};
const size_t rumor_wire_count = RUMOR_COUNT(rumor_wires);

rumor_status rumor_wire_find(const char *name, const rumor_wire **out, rumor_error *err)
{
    size_t index = 0;
    RUMOR_TRY(RUMOR_CHOOSE("sync.wire", "type", name, rumor_wires, &index, err));
    *out = &rumor_wires[index];
    return RUMOR_OK;
}
