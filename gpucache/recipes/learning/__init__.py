"""For a processor that has no family: learns from it what each size of picture becomes, if that is enough."""
