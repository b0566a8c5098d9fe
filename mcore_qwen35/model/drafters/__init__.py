"""What the layout's `m` can hold: the MTP head, or a drafter in its place."""
