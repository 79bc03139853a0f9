"""The formulas of docs/models.md as plain loops over dicts. This module shares no code with cfsql.

As in that page, x and z are ids on the compared axis (`model.by`), and y is an id on the other axis.
"""

import itertools
import math
import re
from collections import Counter
from functools import cached_property
from statistics import fmean, pstdev

import numpy as np
from scipy import stats


class Oracle:
    """Expected results for `frame` (user_id, item_id, rating, rated_at), a Model and a (low, high) `scale`.

    `lists` is {x: {z: similarity}} after `keep`. `users` and `items` are the sorted known ids.
    """

    def __init__(self, frame, model, scale):
        self.model = model
        self.scale = scale
        self.rows = {(row.user_id, row.item_id): row for row in frame.itertuples()}
        self.users = sorted({user for user, _ in self.rows})
        self.min_rating = {"middle": fmean(scale), None: -math.inf}.get(model.min_rating, model.min_rating)
        values = {pair: 1.0 if model.binary else row.rating for pair, row in self.rows.items()}
        self.global_mean = fmean(values.values())
        self.global_deviation = pstdev(values.values())

        self.by_user = {}
        self.by_item = {}
        for (user, item), value in values.items():
            if model.likes_only and self.rows[user, item].rating < self.min_rating:
                continue
            self.by_user.setdefault(user, {})[item] = value
            self.by_item.setdefault(item, {})[user] = value
        self.items = sorted(self.by_item)

        user_biases, item_biases = self._fit_biases()
        self.by_x, self.by_y = self._orient_pair(self.by_user, self.by_item)
        self.x_biases, self.y_biases = self._orient_pair(user_biases, item_biases)
        self.means = {x: fmean(row.values()) for x, row in self.by_x.items()}
        self.weights = {x: {y: self._compute_weight(x, y) for y in row} for x, row in self.by_x.items()}
        self.lists = {x: self._select_neighbors(self._compute_similarities(x)) for x in self.by_x}

    def _orient_pair(self, first, second):
        """Convert (user, item) to (x, y), or the reverse."""
        if self.model.by == "user":
            return first, second
        return second, first

    def _fit_biases(self):
        def compute_biases(ratings_by_id, other_biases, default_damping):
            damping = default_damping if self.model.bias_damping is None else self.model.bias_damping
            biases = {}
            for key, ratings in ratings_by_id.items():
                residual = sum(rating - self.global_mean - other_biases[other] for other, rating in ratings.items())
                biases[key] = residual / (damping + len(ratings))
            return biases

        user_biases = dict.fromkeys(self.by_user, 0.0)
        for _ in range(self.model.baseline_rounds):
            item_biases = compute_biases(self.by_item, user_biases, default_damping=10)
            user_biases = compute_biases(self.by_user, item_biases, default_damping=15)
        return user_biases, item_biases

    def _compute_baseline(self, x, y):
        return self.global_mean + self.x_biases.get(x, 0) + self.y_biases.get(y, 0)

    def _compute_weight(self, x, y):
        model = self.model
        rating = self.by_x[x][y]
        idf = math.log(len(self.by_x)) - math.log(1 + len(self.by_y[y]))
        if model.similarity == "centered_cosine":
            return round(rating - self.means[x], 13)
        if model.similarity in ("residual_cosine", "pearson_baseline"):
            return round(rating - self._compute_baseline(x, y), 13)
        if model.similarity == "tfidf":
            return math.sqrt(rating) * idf
        if model.similarity == "bm25":
            length = sum(self.by_x[x].values()) / fmean(sum(row.values()) for row in self.by_x.values())
            return idf * rating * (model.k1 + 1) / (rating + model.k1 * (1 - model.bm25_b + model.bm25_b * length))
        return rating

    def _compute_norm(self, x):
        return math.hypot(*self.weights[x].values(), self.model.norm_damping**0.5)

    def _compute_raw_similarity(self, x, z, shared):
        model = self.model
        x_weights = np.array([self.weights[x][y] for y in shared])
        z_weights = np.array([self.weights[z][y] for y in shared])
        match model.similarity:
            case "cosine" | "centered_cosine" | "residual_cosine" | "tfidf":
                norms = self._compute_norm(x) * self._compute_norm(z)
                if not norms:
                    return 0
                cosine = x_weights @ z_weights / norms
                return math.copysign(abs(cosine) ** model.power, cosine)
            case "overlap_cosine" | "pearson_baseline" | "pearson":
                if model.similarity == "pearson":
                    x_weights = (x_weights - x_weights.mean()).round(13)
                    z_weights = (z_weights - z_weights.mean()).round(13)
                norms = math.hypot(*x_weights) * math.hypot(*z_weights)
                if not norms or (len(shared) < 2 and model.similarity != "overlap_cosine"):
                    return 0
                return x_weights @ z_weights / norms
            case "msd":
                return 1 / (1 + ((x_weights - z_weights) ** 2).mean())
            case "jaccard":
                return len(shared) / len(self.by_x[x].keys() | self.by_x[z].keys())
            case "bm25":
                return x_weights @ z_weights
            case "walk":
                paths = sum(len(self.by_y[y]) ** -model.a for y in shared)
                return (paths * len(self.by_x[x]) ** -model.b * len(self.by_x[z]) ** -model.c) ** model.power
        raise NotImplementedError(f"The oracle has no formula for similarity={model.similarity!r}.")

    @cached_property
    def _ease_weights(self):
        model = self.model
        matrix = np.array([[y in row for row in self.by_x.values()] for y in self.by_y], float)
        gram = matrix.T @ (matrix * matrix.sum(axis=1, keepdims=True) ** -model.user_power)
        gram *= matrix.sum() / np.trace(gram)
        counts = np.diag(gram)
        inverse = np.linalg.inv(gram + np.diag(model.l2 + model.item_l2 * counts))
        return {
            (x, z): -inverse[i, j] / inverse[j, j] * (counts[i] / counts[j]) ** model.tilt
            for (i, x), (j, z) in itertools.permutations(enumerate(self.by_x), 2)
        }

    def _is_significant(self, correlation, overlap):
        if overlap < 3:
            return False
        t_statistic = abs(correlation) * math.sqrt((overlap - 2) / max(1 - correlation * correlation, 1e-300))
        return 2 * stats.t.sf(t_statistic, overlap - 2) < self.model.max_p

    def _compute_similarity(self, x, z):
        """Return the similarity after every filter and shrinkage, or 0 if z is no neighbor of x."""
        model = self.model
        shared = sorted(self.by_x[x].keys() & self.by_x[z].keys())
        overlap = len(shared)
        if model.similarity == "ease":
            similarity = self._ease_weights[x, z]
        elif model.similarity is None or overlap < model.min_support:
            return 0
        else:
            similarity = self._compute_raw_similarity(x, z, shared)
        if model.max_p is not None and not self._is_significant(similarity, overlap):
            return 0
        shrinkage = model.shrinkage
        if shrinkage is None and model.similarity == "pearson_baseline":
            shrinkage = 100
        if shrinkage:
            similarity *= (overlap - 1) / (overlap - 1 + shrinkage)
        if round(similarity, 9) == 0 or (similarity < 0 and model.negatives == "drop"):
            return 0
        return similarity

    def _compute_similarities(self, x):
        similarities = {z: self._compute_similarity(x, z) for z in self.by_x if z != x}
        return {z: similarity for z, similarity in similarities.items() if similarity}

    def _select_strongest(self, similarities, limit):
        magnitude = abs if self.model.negatives == "strongest" else float
        ranked = sorted(similarities, key=lambda z: (-round(magnitude(similarities[z]), 9), z))
        return {z: similarities[z] for z in ranked[:limit]}

    def _select_neighbors(self, similarities):
        return self._select_strongest(similarities, self.model.keep)

    def _compute_offset(self, x, y):
        if self.model.normalize == "none":
            return 0
        if self.model.normalize == "baseline":
            return self._compute_baseline(x, y)
        return self.means.get(x, self.global_mean)

    def _compute_deviation(self, x):
        if self.model.normalize != "zscore":
            return 1
        return pstdev(self.by_x[x].values()) or self.global_deviation

    def _count_newer_items(self, user, item, history):
        return sum(self.rows[user, other].rated_at > self.rows[user, item].rated_at for other in history)

    def _list_contributors(self, y):
        """List the ids z whose rating with y may contribute to a score."""
        model = self.model
        contributors = list(self.by_y[y])
        if model.aggregate == "sum":
            contributors = [z for z in contributors if self.rows[self._orient_pair(z, y)].rating >= self.min_rating]
        if model.max_history:
            return [z for z in contributors if self._count_newer_items(y, z, contributors) < model.max_history]
        return contributors

    def compute_score(self, user, item):
        """Return (unclipped score, neighbor count), or None with fewer than `min_k` neighbors."""
        model = self.model
        x, y = self._orient_pair(user, item)
        contributors = self._list_contributors(y)
        candidates = {}
        for z in contributors:
            similarity = self.lists[x].get(z, 0) if model.by == "user" else self.lists[z].get(x, 0)
            if z != x and (similarity or model.negatives == "signed"):
                candidates[z] = similarity
        neighbors = {z: value for z, value in self._select_strongest(candidates, model.k).items() if value}
        if len(neighbors) < model.min_k:
            return None

        denominator = 1
        if model.aggregate == "mean":
            denominator = sum(map(abs, neighbors.values())) + model.damping
        if model.normalize == "blend":
            total = sum(similarity * self.by_x[z][y] for z, similarity in neighbors.items())
            return (self.means[x] + total / denominator) / 2, len(neighbors)
        total = 0
        for z, similarity in neighbors.items():
            deviation = self._compute_deviation(z)
            if not deviation:
                continue
            contribution = similarity * (self.by_x[z][y] - self._compute_offset(z, y)) / deviation
            if model.recency:
                contribution *= (1 + self._count_newer_items(y, z, contributors)) ** -model.recency
            total += contribution
        if model.popularity_penalty:
            total *= self.discounts[item]
        return self._compute_offset(x, y) + self._compute_deviation(x) * total / denominator, len(neighbors)

    @cached_property
    def discounts(self):
        frequencies = {item: len(users) for item, users in self.by_item.items()}
        return compute_discounts(frequencies, self.model.popularity_penalty)

    def _compute_fallback(self, user, item, source):
        model = self.model
        if model.aggregate == "sum":
            return 0
        if model.fallback == "middle" and (model.normalize == "none" or source == "fallback"):
            return fmean(self.scale)
        if model.normalize == "none":
            return self.global_mean
        return self._compute_offset(*self._orient_pair(user, item))

    def predict_rating(self, user, item):
        """Return (prediction, neighbor count, source)."""
        scored = None
        if user not in self.by_user:
            source = "unknown_user"
        elif item not in self.by_item:
            source = "unknown_item"
        else:
            scored = self.compute_score(user, item)
            source = "neighbors" if scored else "fallback"
        prediction, neighbor_count = scored or (self._compute_fallback(user, item, source), 0)
        if self.model.clip and self.model.aggregate == "mean":
            low, high = self.scale
            prediction = min(max(prediction, low), high)
        return prediction, neighbor_count, source

    def recommend(self, user, n):
        """Return the top n (item, score). The score is NaN for a popularity backfill."""
        candidates = [item for item in self.by_item if self.model.repeats or (user, item) not in self.rows]
        scores = {}
        for item in candidates:
            scored = self.compute_score(user, item) if user in self.by_user else None
            if scored is None:
                continue
            score, _ = scored
            if self.model.aggregate == "mean" or round(score, 9) > 0:
                scores[item] = score
        ranked = sorted(scores, key=lambda item: (-round(scores[item], 9), item))
        backfill = sorted(set(candidates) - set(scores), key=lambda item: (-len(self.by_item[item]), item))
        return [(item, scores.get(item, math.nan)) for item in ranked + backfill][:n]


def compute_discounts(frequencies, penalty, growths=None):
    """Return each item's factor for `popularity_penalty`."""
    row_frequencies = sorted(frequencies.values())
    median = next(f for f in row_frequencies if sum(x for x in row_frequencies if x <= f) >= sum(row_frequencies) / 2)
    discounts = {}
    for item, frequency in frequencies.items():
        growth = max(1, growths[item]) if growths else 1
        discounts[item] = (1 + frequency * growth / (max(median, 1) / 2)) ** -(penalty or 0)
    return discounts


class BlendedOracle(Oracle):
    """The oracle for an item model with `graded`, the weights of all components, `fading`, `trend` and `lift`.

    `titles` is {item: catalog text}. `blended_similarities` is `lists` before the final `keep`.
    """

    def __init__(self, frame, model, scale, titles):
        super().__init__(frame, model, scale)
        transitions = self._compute_transitions()
        diagonal = {item: {item: (3 / (len(users) + 20) / len(users)) ** 0.5} for item, users in self.by_item.items()}
        components = [
            (self.lists, 1, 1),
            (transitions, model.next_weight, 1),
            (diagonal, model.self_weight, 1),
            (self._compute_two_hops(transitions), model.two_hop_weight, 1),
            (self._compute_text_similarities(titles), model.words_weight, 3),
        ]
        self.blended_similarities = {item: Counter() for item in self.by_item}
        for similarities, weight, exponent in components:
            for item, row in similarities.items():
                for neighbor, similarity in self._select_neighbors(row).items():
                    if weight:
                        self.blended_similarities[item][neighbor] += weight * similarity**exponent
        self.lists = {item: self._select_neighbors(row) for item, row in self.blended_similarities.items()}

        # An age is the fraction of all rows that are newer. Tied rows count half.
        times = [self.rows[user, item].rated_at for item, users in self.by_item.items() for user in users]
        self.ages = {}
        for time, tie_count in Counter(times).items():
            newer_count = sum(other > time for other in times)
            self.ages[time] = (newer_count + (tie_count - 1) / 2) / len(times)

    def _compute_transitions(self):
        transitions = {item: Counter() for item in self.by_item}
        for user, history in self.by_user.items():
            times = {item: self.rows[user, item].rated_at for item in history}
            tie_counts = Counter(times.values())
            for x, z in itertools.permutations(history, 2):
                gap = 1 + sum(times[x] < time < times[z] for time in times.values())
                if times[x] < times[z] and gap <= 5:
                    weight = 1 / (gap * tie_counts[times[x]] * tie_counts[times[z]])
                    weight *= (len(self.by_item[x]) * len(self.by_item[z])) ** -0.6
                    transitions[x][z] += weight
                    transitions[z][x] += 0.4 * weight
        return transitions

    def _compute_two_hops(self, transitions):
        links = {}
        for item in self.by_item:
            sums = Counter(self.lists[item]) + Counter(self._select_neighbors(transitions[item]))
            links[item] = self._select_strongest(sums, 30)
        two_hops = {item: Counter() for item in self.by_item}
        for x, first_hops in links.items():
            for y, first_weight in first_hops.items():
                for z, second_weight in links[y].items():
                    if z != x:
                        two_hops[x][z] += first_weight * second_weight
        return two_hops

    def _compute_text_similarities(self, titles):
        terms = {item: set(re.findall(r"\w+", titles[item].lower())) for item in self.by_item}
        document_counts = Counter(itertools.chain.from_iterable(terms.values()))

        def sum_squared_idf(term_set):
            return sum((math.log((1 + len(terms)) / document_counts[term]) + 1) ** 2 for term in term_set)

        similarities = {item: {} for item in terms}
        for x, z in itertools.permutations(terms, 2):
            if shared := terms[x] & terms[z]:
                norms = math.sqrt(sum_squared_idf(terms[x]) * sum_squared_idf(terms[z]))
                similarities[x][z] = sum_squared_idf(shared) / norms
        return similarities

    def _compute_confidence(self, user, item):
        _, high = self.scale
        fraction = (self.rows[user, item].rating - self.min_rating) / (high - self.min_rating)
        return ((1 + fraction) / 2) ** 3

    def _compute_popularity(self, item, exponents):
        popularity = 1
        for half_life, exponent in zip((0.01, 0.05, 0.25, math.inf), exponents, strict=True):
            decayed_count = 0
            for user in self.by_item[item]:
                age = self.ages[self.rows[user, item].rated_at]
                decayed_count += self._compute_confidence(user, item) * 0.5 ** (age / half_life)
            popularity *= (1 + decayed_count) ** exponent
        return popularity

    def _compute_personal_score(self, user, item):
        history = self.by_user.get(user, {})
        ranks = {seen_item: 1 + self._count_newer_items(user, seen_item, history) for seen_item in history}
        score = 0
        for weight, exponent in zip(self.model.fading, (0, 0.7, 2), strict=True):
            norm = sum(rank**-exponent for rank in ranks.values()) ** 0.7
            for seen_item, rank in ranks.items():
                decay = weight * rank**-exponent / norm
                score += decay * self._compute_confidence(user, seen_item) * self.lists[seen_item].get(item, 0)
        return score

    def compute_sort_score(self, user, item):
        """Return the sort score: popularity times the personalization gain."""
        model = self.model
        gain = model.lift * self._compute_popularity(item, model.lift_trend) * self._compute_personal_score(user, item)
        return self._compute_popularity(item, model.trend) * (1 + gain) * self.discounts[item]

    @cached_property
    def discounts(self):
        totals = {item: self._compute_popularity(item, (0, 0, 0, 1)) - 1 for item in self.by_item}
        recents = {item: self._compute_popularity(item, (0, 1, 0, 0)) - 1 for item in self.by_item}
        scale = sum(totals.values()) / sum(recents.values())
        growths = {item: scale * recents[item] / totals[item] for item in totals}
        return compute_discounts(totals, self.model.popularity_penalty, growths)

    def recommend(self, user, n):
        candidates = [item for item in self.by_item if self.model.repeats or (user, item) not in self.rows]
        scores = {item: self.compute_sort_score(user, item) for item in candidates}
        ranked = sorted(scores, key=lambda item: (-round(scores[item], 9), item))
        return [(item, scores[item] if self._compute_personal_score(user, item) else math.nan) for item in ranked[:n]]
