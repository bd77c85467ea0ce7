/* GetChoices lists the tables of methods and wires. */
#include "common/wires.h"
#include "coordinator/plan/spec.h"
#include "coordinator/plan/traits.h"
#include "coordinator/service/handlers.h"

rumor_status rumor_handle_get_choices(rumor_service *service, rumor_job *job, rumor_call *call)
{
    (void)service;
    (void)job;
    Rumor__V1__Choices *choices = rumor_call_new_response(call);
    Rumor__V1__Traits **algorithms =
        RUMOR_NEW(&call->arena, Rumor__V1__Traits *, 1 + rumor_method_count);
    char **wires = RUMOR_NEW(&call->arena, char *, rumor_wire_count);
    if (!choices || !algorithms || !wires) {
        return rumor_fail_memory(&call->err, "the choices");
    }
    static const rumor_traits automatic = {.name = RUMOR_AUTO};
    for (size_t i = 0; i <= rumor_method_count; i++) {
        algorithms[i] = rumor_traits_describe(&call->arena, i ? &rumor_methods[i - 1] : &automatic);
        if (!algorithms[i]) {
            return rumor_fail_memory(&call->err, "the choices");
        }
    }
    for (size_t i = 0; i < rumor_wire_count; i++) {
        wires[i] = (char *)rumor_wires[i].name;
    }
    choices->algorithms = algorithms;
    choices->n_algorithms = 1 + rumor_method_count;
    choices->wires = wires;
    choices->n_wires = rumor_wire_count;
    call->response = choices;
    call->done(call);
    return RUMOR_OK;
}
