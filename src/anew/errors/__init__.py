"""What an error means. Nothing here does I/O. grpc and protobuf load with the first error that needs them."""
