// A link's group is a number that rules can read. It is set when the link is made and goes with the
// link, so the rules learn these facts about a sandbox without being changed.

/**
 * The instance reaches only what its grant opens. That grant goes when its destroy begins or
 * its record is damaged. A link that release 0.1.0 made has the group 0, or 0xba01 if it is offline.
 */
export const RESTRICTED = 1;
/** The guest has the inner addresses. */
export const INNER = 2;
/** The 16 bits from here on are the position of the instance's address in the subnet. */
export const ADDRESS_SHIFT = 8;
/** Keeps clear of the small numbers that operators give to their own groups. */
const BASE = 0x3a00_0000;

export function linkGroup(addressIndex: number, isRestricted: boolean, isInner: boolean): number {
  return (
    BASE | (addressIndex << ADDRESS_SHIFT) | (isRestricted ? RESTRICTED : 0) | (isInner ? INNER : 0)
  );
}

/** An nft match for the links whose group has this bit. */
export const hasFlag = (group: "iifgroup" | "oifgroup", flag: number) => `${group} & ${flag} != 0`;
