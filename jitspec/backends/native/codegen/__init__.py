"""From statements to machine code, through LLVM IR that is written as text."""
