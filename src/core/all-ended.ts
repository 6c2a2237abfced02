/** Like Promise.all, but nothing is still under way when it fails. */
export async function allEnded(work: Promise<unknown>[]): Promise<void> {
  await Promise.allSettled(work);
  await Promise.all(work);
}
