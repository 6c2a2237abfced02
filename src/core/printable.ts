/** Text from the node may quote a guest, which must not get to control the user's terminal. */
export function printable(text: string): string {
  return text.replace(/\r\n/g, "\n").replace(/(?![\n\t])\p{Cc}/gu, "?");
}
