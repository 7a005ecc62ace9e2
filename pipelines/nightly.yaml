# Retrain every night on the last four weeks of flights, and score the next day's.
#
#   python pipelines/replay_flights.py --days 14
name: nightly
data:
  source: data/nightly/landed/*.parquet
  task: flight
  target: arr_delay
  time: date
  features: [dep_delay, distance, hour, carrier, origin]
  incomplete: skip  # cancelled and diverted flights have no arrival
  settle_seconds: 0  # the files are renamed into place
model: {type: psvr}
window: {days: 28}
checks: {max_age_days: 1, min_newest_day_rows: 100}
scoring:
  source: data/nightly/tomorrow.parquet
  out: data/nightly/scores.parquet
  keys: [date, carrier, origin, dest]
schedule: {cron: "30 3 * * *", timezone: America/New_York}
workdir: work/nightly
