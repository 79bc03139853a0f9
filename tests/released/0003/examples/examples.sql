-- Worked queries for a refreshed file with ratings and titles, such as the one that `cfsql demo` leaves.
-- All of them run in any DuckDB client, read-only.

-- One user's top 5, from their ratings as they are now.
SELECT rank, title, score, source FROM cf_top_recommend(1, n := 5);

-- Everyone's first pick, as stored by the last refresh.
SELECT user_id, title
FROM cf_top_recommendations JOIN cf_items USING (item_id)
WHERE rank = 1
ORDER BY user_id;

-- A top 5 among some of the catalogue. The filter comes before the cut.
SELECT rank, title
FROM cf_top_recommend_among(1, (SELECT list(item_id) FROM cf_items WHERE title LIKE 'The %'), n := 5);

-- A visitor with a basket, and one who gave two ratings.
SELECT rank, title FROM cf_top_recommend_for([1, 2]);
SELECT rank, title, score FROM cf_stars_recommend_for([1, 20], ratings := [5, 1]);

-- "People who liked this also liked", with the number of people behind each.
SELECT title, similarity, overlap FROM cf_top_similar(1);

-- The same question put to the ratings as they are now. The filter makes the view compute one item only.
SELECT * FROM cf_stars_similarity WHERE item_id = 1 ORDER BY similarity DESC LIMIT 5;

-- One predicted rating, and the ratings that it came from.
SELECT prediction, neighbors, source FROM cf_stars_predict(1, 2);
SELECT title, rating, similarity, contribution
FROM cf_stars_explain(1, 2) JOIN cf_items ON item_id = neighbor_id
ORDER BY contribution DESC;

-- The unrated items that user 1 would rate highest, where at least three neighbours say so.
SELECT title, prediction, neighbors
FROM cf_stars_predictions JOIN cf_items USING (item_id)
WHERE user_id = 1 AND neighbors >= 3
ORDER BY prediction DESC
LIMIT 5;

-- Which items take up the lists.
SELECT title, count(*) AS lists
FROM cf_top_recommendations JOIN cf_items USING (item_id)
GROUP BY title
ORDER BY lists DESC, title
LIMIT 5;

-- The latest refreshes.
SELECT started_at, model, status, seconds, coverage, error FROM cf_refreshes ORDER BY refresh_id DESC LIMIT 5;
