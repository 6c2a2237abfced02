/** Lets one loop sleep until something that it looks at may have changed. */
export class Wakeup {
  #resolve = () => {};

  readonly wake = (): void => this.#resolve();

  wait(): Promise<void> {
    return new Promise((resolve) => {
      this.#resolve = resolve;
    });
  }
}
