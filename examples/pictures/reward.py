def compute_score(solution_str: str, ground_truth: str, **_: object) -> dict[str, float]:
    right = float(solution_str.strip(" .").lower() == ground_truth)
    return {"score": right, "acc": right}
