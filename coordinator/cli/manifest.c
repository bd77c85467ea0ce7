/* `rumor manifest`: a job's Kubernetes objects. */
#include <stdio.h>

#include "coordinator/cli/commands.h"
#include "coordinator/cli/remote.h"

static rumor_status print_manifest(rumor_remote *remote, rumor_error *err)
{
    Rumor__V1__JobName request = RUMOR__V1__JOB_NAME__INIT;
    Rumor__V1__Manifest *manifest = NULL;
    request.name = (char *)remote->operand;
    RUMOR_TRY(rumor_remote_call(remote, "GetManifest", &request, (void *)&manifest, err));
    fputs(manifest->document, stdout);
    return RUMOR_OK;
}

int rumor_command_manifest(int argc, char **argv)
{
    static const rumor_remote_command command = {
        "NAME",
        "Print a job's Kubernetes objects as JSON, for `kubectl apply -f -`. They hold its token.",
        .run = print_manifest};
    return rumor_remote_main(&command, argc, argv);
}
