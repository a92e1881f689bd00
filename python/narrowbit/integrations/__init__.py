"""What other libraries' extension points need."""
