# Inferred from names and shapes, with no run. Check the rules that are marked as guessed.
version: 1
rules:
  # Guessed: other tensors fit as well, and the names do not decide.
  # If it is wrong, one of these rules, given as a hint, may be right:
  #   {"from": "{b,a}", "to": "{x,y}"}
  - from: '{a,b}'
    to: '{x,y}'
    guessed: x88644602
  # Settled: nothing else fits.
  - from: c
    to: c
