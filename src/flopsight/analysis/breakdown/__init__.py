"""Where the time went: the waterfall from the peak down to the MFU, and what to fix first."""
