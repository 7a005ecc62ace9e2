# How late will a flight arrive, given what is known as it leaves the gate?
# Each of the 3,800 flight numbers is a task. Some fly daily, and many only a few times.
# Airlines, destinations and days group the rows too, across the flight numbers.
#
#   python pipelines/fetch_flights.py
#   mtl-dask run pipelines/flights.yaml
name: flights
data:
  source: data/flights.csv.zip
  task: flight
  target: arr_delay
  features: [dep_delay, distance, hour, origin]
  incomplete: skip  # cancelled and diverted flights have no arrival
model:
  groups: [carrier, dest, [month, day]]
  # Naming the terms is quickest. Without these four lines the model chooses its own.
  slopes: [dep_delay]
  curves: [dep_delay, hour]
  task_curves: false
  interactions: false
workdir: work/flights
