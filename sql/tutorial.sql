-- Collaborative filtering from the ground up. Run it in any file that has cf_ratings, such as `cfsql demo` leaves.
-- It gives what the preset user_pearson gives, and then what that preset gives with by='item'.

-- 1. Means. One person's 3 is another's 5, so measure each rating from its user's mean.
CREATE OR REPLACE TEMP VIEW by_user AS
SELECT user_id, item_id, avg(rating) OVER (PARTITION BY user_id) AS mean, rating - mean AS excess
FROM cf_ratings WHERE rating IS NOT NULL;

-- 2. Pearson similarity. Two users are alike if they rate the same items above, or below, their own means.
--    Dividing by the length of each one's excesses brings that into the range -1 to 1.
CREATE OR REPLACE TEMP VIEW user_similarity AS
WITH lengths AS (SELECT user_id, sqrt(sum(excess * excess)) AS length FROM by_user GROUP BY user_id)
SELECT me.user_id, you.user_id AS neighbor_id,
       sum(me.excess * you.excess) / nullif(mine.length * yours.length, 0) AS similarity
FROM by_user me JOIN by_user you ON you.item_id = me.item_id AND you.user_id <> me.user_id
JOIN lengths mine ON mine.user_id = me.user_id JOIN lengths yours ON yours.user_id = you.user_id
GROUP BY me.user_id, you.user_id, mine.length, yours.length;

-- 3. The k nearest. For each item that a user has not seen, take the 20 most similar users who rated it.
--    A rater who has nothing in common with the user has a similarity of 0.
CREATE OR REPLACE TEMP VIEW nearest_users AS
SELECT me.user_id, you.item_id, me.mean, you.excess, coalesce(s.similarity, 0) AS similarity
FROM (SELECT DISTINCT user_id, mean FROM by_user) me CROSS JOIN by_user you
ANTI JOIN cf_ratings seen ON seen.user_id = me.user_id AND seen.item_id = you.item_id
LEFT JOIN user_similarity s ON s.user_id = me.user_id AND s.neighbor_id = you.user_id
QUALIFY row_number() OVER (
    PARTITION BY me.user_id, you.item_id ORDER BY round(coalesce(s.similarity, 0), 9) DESC, you.user_id) <= 20;

-- 4. The mean-centred prediction: the user's own mean, plus the neighbours' excesses weighted by similarity.
CREATE OR REPLACE TEMP VIEW user_predictions AS
SELECT user_id, item_id, mean + sum(similarity * excess) / sum(abs(similarity)) AS prediction
FROM nearest_users WHERE round(similarity, 9) <> 0 GROUP BY user_id, item_id, mean;

-- 5. A top 10. Rounding makes equal scores tie, and the id settles a tie.
SELECT item_id, prediction FROM user_predictions WHERE user_id = 1 ORDER BY round(prediction, 9) DESC, item_id LIMIT 10;

-- The same by item. Swap the two axes: measure each rating from its item's mean...
CREATE OR REPLACE TEMP VIEW by_item AS
SELECT user_id, item_id, avg(rating) OVER (PARTITION BY item_id) AS mean, rating - mean AS excess
FROM cf_ratings WHERE rating IS NOT NULL;

-- ...call two items alike if the same users rate both above, or below, the items' means...
CREATE OR REPLACE TEMP VIEW item_similarity AS
WITH lengths AS (SELECT item_id, sqrt(sum(excess * excess)) AS length FROM by_item GROUP BY item_id)
SELECT this.item_id, that.item_id AS neighbor_id,
       sum(this.excess * that.excess) / nullif(here.length * there.length, 0) AS similarity
FROM by_item this JOIN by_item that ON that.user_id = this.user_id AND that.item_id <> this.item_id
JOIN lengths here ON here.item_id = this.item_id JOIN lengths there ON there.item_id = that.item_id
GROUP BY this.item_id, that.item_id, here.length, there.length;

-- ...for each unseen item, take the 20 most similar items that the user has rated...
CREATE OR REPLACE TEMP VIEW nearest_items AS
SELECT that.user_id, this.item_id, this.mean, that.excess, coalesce(s.similarity, 0) AS similarity
FROM (SELECT DISTINCT item_id, mean FROM by_item) this CROSS JOIN by_item that
ANTI JOIN cf_ratings seen ON seen.user_id = that.user_id AND seen.item_id = this.item_id
LEFT JOIN item_similarity s ON s.item_id = this.item_id AND s.neighbor_id = that.item_id
QUALIFY row_number() OVER (
    PARTITION BY that.user_id, this.item_id ORDER BY round(coalesce(s.similarity, 0), 9) DESC, that.item_id) <= 20;

-- ...and predict the item's mean, plus the user's excesses on those.
CREATE OR REPLACE TEMP VIEW item_predictions AS
SELECT user_id, item_id, mean + sum(similarity * excess) / sum(abs(similarity)) AS prediction
FROM nearest_items WHERE round(similarity, 9) <> 0 GROUP BY user_id, item_id, mean;

SELECT item_id, prediction FROM item_predictions WHERE user_id = 1 ORDER BY round(prediction, 9) DESC, item_id LIMIT 10;
