import type { Interceptor } from "@connectrpc/connect";

/** Replaces whatever a call throws, at its start or in the middle of its stream. */
export function mapErrors(map: (caught: unknown) => unknown): Interceptor {
  async function* mapped<T>(messages: AsyncIterable<T>): AsyncGenerator<T> {
    try {
      yield* messages;
    } catch (caught) {
      throw map(caught);
    }
  }
  return (next) => async (request) => {
    try {
      const response = await next(request);
      return response.stream ? { ...response, message: mapped(response.message) } : response;
    } catch (caught) {
      throw map(caught);
    }
  };
}
