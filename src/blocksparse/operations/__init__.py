"""Operations on a matrix's storage. `BlockMatrix` is the facade above them."""
