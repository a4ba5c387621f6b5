"""Forecast the next 6 hours of Seattle's temperature from the last 48.

The series has one gap, where summer time begins, and no window crosses it. Each batch holds
consecutive windows, and the batches come shuffled. Needs torch and vega_datasets.

The data: hourly temperatures for 2010, in the public domain, from the US National Oceanic and
Atmospheric Administration, as packaged by vega_datasets.
"""

import torch
from vega_datasets import local_data

import ladle

PAST, AHEAD, DAY = 48, 6, 24

hours = ladle.Csv(local_data.seattle_temps.filepath, dtypes={"temp": "float32"})
windows = ladle.Windows(hours, PAST, horizon=AHEAD, time="date", targets="temp")
train, test = windows.split_at("2010-10-01")
print(f"{len(windows)} windows; {windows.dropped} dropped at the gap, {train.dropped} at the cut")

torch.manual_seed(0)
correction = torch.nn.Linear(PAST - DAY, AHEAD)
optimizer = torch.optim.Adam(correction.parameters(), lr=3e-3)


def as_yesterday(past):
    return past[:, -DAY : -DAY + AHEAD]


def forecast(past):
    return as_yesterday(past) + correction(past[:, DAY:] - past[:, :-DAY])


loader = ladle.Loader(train, 64, order=ladle.Runs(), to="torch")
for _ in range(5):
    for past, future in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(forecast(past["temp"]), future).backward()
        optimizer.step()

batch = next(ladle.Loader(test, len(test), to="torch").batches())
past, future = batch.data
errors = (forecast(past["temp"]) - future).detach().abs().mean(dim=1)
naive = (as_yesterday(past["temp"]) - future).abs().mean()
worst = test.locate(batch.ids[errors.argmax()], point=PAST).time
print(f"Mean error from October on: {errors.mean():.3f} °F. Repeating yesterday: {naive:.3f} °F.")
print(f"The worst forecast is the one for {worst.astype('datetime64[m]')}.")
assert errors.mean() < 0.6 * naive

latest = windows.latest()
(coming,) = forecast(ladle.Loader(latest, 1, to="torch").peek()["temp"]).tolist()
last = latest.locate(0, point=-1).time.astype("datetime64[m]")
print(f"The hours after {last}: {', '.join(f'{temp:.1f}' for temp in coming)} °F.")
