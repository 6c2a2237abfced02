// The labels of the short-lived instances that do a part of other work.

/** It runs a step of the build of this image. */
export const BUILD_LABEL = "barista.build";
/** It has this volume, so that files can be copied in or out. */
export const VOLUME_LABEL = "barista.volume";
