"""From records to answers: ranking, TensorBoard, the report, exports and prediction."""
