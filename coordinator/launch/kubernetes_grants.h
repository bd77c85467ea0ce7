/* What the operator lets jobs' pods have. A Secret, an account or a runtime class is a power, and
 * so are labels and annotations, which Services, policies and webhooks act on.
 *
 * Grants are text such as "secret=hf,label=team,annotation=prometheus.io*". */
#ifndef RUMOR_COORDINATOR_LAUNCH_KUBERNETES_GRANTS_H
#define RUMOR_COORDINATOR_LAUNCH_KUBERNETES_GRANTS_H

#include <rumor/v1/launch.pb-c.h>

#include "common/error.h"

rumor_status rumor_grants_validate(const char *grants, rumor_error *err);

/* RUMOR_INVALID names the first thing that the pod asks for and valid `grants` lack. */
rumor_status rumor_grants_check(const char *grants, const Rumor__V1__KubernetesSpec *pod,
                                rumor_error *err);

#endif
