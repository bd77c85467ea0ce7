#include "common/methods.h"

#include <assert.h>

#include "common/macros.h"
#include "common/suggest.h"

const rumor_traits rumor_methods[] = {
#define METHOD(word, ...) {.name = #word, __VA_ARGS__},
#include "common/methods.def"
#undef METHOD
};
const size_t rumor_method_count = RUMOR_COUNT(rumor_methods);

rumor_status rumor_traits_find(const char *name, const rumor_traits **out, rumor_error *err)
{
    size_t index = 0;
    RUMOR_TRY(RUMOR_CHOOSE("sync.algorithm", "algorithm", name, rumor_methods, &index, err));
    *out = &rumor_methods[index];
    return RUMOR_OK;
}

const rumor_traits *rumor_traits_of(const char *name)
{
    const rumor_traits *traits = NULL;
    (void)rumor_traits_find(name, &traits, NULL);
    assert(traits);
    return traits;
}
