// Browser storage, which can be switched off or full. `area` is "localStorage" or "sessionStorage".

export function recall(area, key) {
  try {
    return JSON.parse(window[area].getItem(`monokernel.${key}`));
  } catch {
    return null;
  }
}

/** Returns whether the value was stored. */
export function keep(area, key, value) {
  try {
    window[area].setItem(`monokernel.${key}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
