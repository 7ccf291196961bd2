"""The DRA front end: gRPC and registration. It knows neither hardware nor the API server."""
