/* A second file of a program, to show that all its files share one trace. */
#include "layerdiff.h"

void record_on_host(const char *name);

void record_on_host(const char *name) {
    const float values[3] = {1.5f, 2.5f, 3.5f};
    layerdiff_rows(name, LAYERDIFF_NO_LAYER, values, LAYERDIFF_F32, 1, 3);
}
