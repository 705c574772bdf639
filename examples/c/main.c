/* Cuts a 1920x1080 photo into a vision-language model's patches, with no Python at run time.
 *
 *   python export.py vlm_patches.pt2
 *   torchloom compile vlm_patches.pt2 -o vlm_patches.o
 *   cc main.c vlm_patches.o -I. -pthread -lm -o patches
 *   ./patches 1080 1920 < photo.rgb > patches.f32
 */
#include <stdio.h>
#include <stdlib.h>

#include "vlm_patches.h"

static int fail(const char *reason) {
    fprintf(stderr, "patches: %s\n", reason);
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 3) return fail("usage: patches HEIGHT WIDTH < RGB_BYTES > FLOATS");
    uint16_t height = atoi(argv[1]), width = atoi(argv[2]);
    size_t bytes = (size_t)height * width * 3;
    uint8_t *photo = malloc(bytes);
    if (!photo || fread(photo, 1, bytes, stdin) != bytes) return fail("cannot read the photo");

    float mean[] = {0.5f, 0.5f, 0.5f}, deviation[] = {0.5f, 0.5f, 0.5f};
    vlm_patches_tensor inputs[] = {{photo, {height, width, 3}}, {mean, {3}}, {deviation, {3}}};
    vlm_patches_tensor patches;
    vlm_patches_session *session = vlm_patches_create(0);
    int code = vlm_patches_run(session, inputs, &patches);
    if (code != VLM_PATCHES_OK) return fail(vlm_patches_message(code));

    size_t count = patches.shape[0] * patches.shape[1] * patches.shape[2] * patches.shape[3];
    if (fwrite(patches.data, sizeof(float), count, stdout) != count) return fail("cannot write");
    vlm_patches_destroy(session);
    free(photo);
    return 0;
}
