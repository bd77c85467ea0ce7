/* The OpenAPI description, made from the route table and the protobuf descriptors. */
#ifndef RUMOR_COORDINATOR_HTTP_OPENAPI_H
#define RUMOR_COORDINATOR_HTTP_OPENAPI_H

/* The caller frees the text, which is NULL when memory runs out. */
char *rumor_openapi_print(void);

#endif
