// Attention Sweep's panel.
export function drawSweep() {}
