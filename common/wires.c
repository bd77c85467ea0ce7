#include "common/wires.h"

#include "common/suggest.h"

static const rumor_wire wires[] = {
    {"fp32", RUMOR_FP32, 1, 4},
    {"bf16", RUMOR_BF16, 1, 2},
    {"fp16", RUMOR_FP16, 1, 2},
};

rumor_status rumor_wire_find(const char *name, const rumor_wire **out, rumor_error *err)
{
    size_t index = 0;
    RUMOR_TRY(RUMOR_CHOOSE("sync.wire", "type", name, wires, &index, err));
    *out = &wires[index];
    return RUMOR_OK;
}
