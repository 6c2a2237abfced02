/** Lets the work on each key take turns. */
export class Turns {
  readonly #last = new Map<string, Promise<unknown>>();

  take<T>(key: string, work: () => Promise<T>): Promise<T> {
    const result = Promise.resolve(this.#last.get(key)).then(work);
    const turn = result.catch(() => {});
    this.#last.set(key, turn);
    void turn.then(() => this.#last.get(key) === turn && this.#last.delete(key));
    return result;
  }
}
