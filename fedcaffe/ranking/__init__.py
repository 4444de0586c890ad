"""Tables of defences against attacks, whose results are stored, and a new method's place in one."""
