"""Operations, their order, and the streams that run them."""
