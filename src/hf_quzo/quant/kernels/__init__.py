"""The integer products for each kind of device, and the choice among them."""
